"""Is a GPU kernel right, how fast is it, and how far is it from the limit?"""
