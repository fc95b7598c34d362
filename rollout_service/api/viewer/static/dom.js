// DOM construction for every view. Strings become text nodes, so no text is ever parsed as markup.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "circle", "rect", "text"]);

/**
 * Creates an element, as in `h("a.badge.success", {href}, "text", child)`; `h` is the usual hyperscript name.
 * The attribute object is optional. Attributes and children that are null, undefined or false are omitted.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") for (const property of Object.entries(value)) node.style.setProperty(...property);
    else node.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(node, children);
}

/** Replaces the children of `node` with `children`, which may be nested arrays, and returns `node`. */
export function setChildren(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}

/** Replaces the children of `node` only if they differ, and restores the focus by index. For polled views. */
export function updateChildren(node, ...children) {
  const updated = setChildren(node.cloneNode(), children);
  if (updated.isEqualNode(node)) return;
  const getFocusableNodes = () => [...node.querySelectorAll("a, button")];
  const focusedIndex = getFocusableNodes().indexOf(document.activeElement);
  setChildren(node, [...updated.childNodes]);
  getFocusableNodes()[focusedIndex]?.focus({ preventScroll: true });
}
