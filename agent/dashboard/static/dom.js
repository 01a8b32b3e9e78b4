// Everything on the pages is built here, from nodes and text, so no name can become markup.

const nodes = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** `h("a.big", {href}, "text")`. Children that are false, null or empty are left out. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(node, properties);
    Object.assign(node.style, style);
  }
  node.append(...nodes(children));
  return node;
}

export const fill = (node, ...children) => node.replaceChildren(...nodes(children));

export const table = (name, headings, rows) =>
  h(`table.${name}`, h("thead", h("tr", headings.map((text) => h("th", text)))), h("tbody", rows));

export const meter = (share) => h(".meter", h("i", { style: { width: `${Math.min(100, 100 * share)}%` } }));

export function toast(text) {
  const node = document.getElementById("toast");
  node.textContent = text;
  node.hidden = false;
  clearTimeout(node.timer);
  node.timer = setTimeout(() => (node.hidden = true), 5000);
}

/** Resolves to the form's fields, or to null if the person cancels. */
export function ask(title, verb, ...content) {
  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const form = h("form", h("h2", title), content, h(".buttons", cancel, h("button.primary", verb)));
  const dialog = h("dialog", form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    const end = (answer) => (dialog.remove(), resolve(answer));
    dialog.onclose = () => end(null);
    form.onkeydown = (event) => {
      if (event.key === "Enter" && event.repeat) event.preventDefault();
    };
    form.onsubmit = (event) => (event.preventDefault(), end(Object.fromEntries(new FormData(form))));
  });
}

export const field = (label, properties) => h("label", label, h("input", properties));
