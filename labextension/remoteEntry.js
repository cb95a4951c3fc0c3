// Highlights cells that start with %%cuda or %%exercise as C++.
//
// This file is the source, and nothing builds it. JupyterLab loads an extension as a module-federation
// container: it calls `init` with the packages that it shares, and then `get` for the plugin.
// It is not in the usual static/ folder, whose files a browser would keep even after an upgrade.
(() => {
  "use strict";

  const MAGIC = /^\s*%%(cuda|exercise)(\s|$)/;
  let sharedPackages;

  async function shared(name) {
    const [only] = Object.values(sharedPackages[name]); // these are singletons, so there is one version
    return (await only.get())();
  }

  async function plugin() {
    const [{ EditorExtensionRegistry, IEditorExtensionRegistry, IEditorLanguageRegistry }, state] =
      await Promise.all(["@jupyterlab/codemirror", "@codemirror/state"].map(shared));

    // An editor uses its first language, so C++ is put ahead of the notebook's own while the magic is there.
    function followMagic(cpp, source) {
      const compartment = new state.Compartment();
      const [on, off] = [state.Prec.highest(cpp), []];
      const languageOf = (text) => (MAGIC.test(text) ? on : off);
      return [
        compartment.of(languageOf(source)),
        state.EditorState.transactionExtender.of((edit) => {
          if (!edit.docChanged) return null;
          const language = languageOf(edit.newDoc.toString());
          if (language === compartment.get(edit.startState)) return null;
          return { effects: compartment.reconfigure(language) };
        }),
      ];
    }

    return {
      id: "perfkit:cuda-cells",
      description: "Highlights %%cuda and %%exercise cells as C++.",
      autoStart: true,
      requires: [IEditorExtensionRegistry, IEditorLanguageRegistry],
      async activate(app, extensions, languages) {
        const cpp = (await languages.getLanguage("text/x-c++src")).support;
        extensions.addExtension({
          name: "perfkit:cuda-cells",
          factory: ({ model }) =>
            model.type === "code"
              ? EditorExtensionRegistry.createImmutableExtension(followMagic(cpp, model.sharedModel.getSource()))
              : null,
        });
      },
    };
  }

  (window._JUPYTERLAB ??= {}).perfkit = {
    init(packages) {
      sharedPackages = packages;
    },
    async get() {
      const module = { __esModule: true, default: await plugin() };
      return () => module;
    },
  };
})();
