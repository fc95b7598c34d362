// Keyboard shortcuts. A key activates the element whose `data-key` names it.
// The keys j and k move the focus through the elements that have `data-navigable`.

const FORM_FIELDS = "input:not([type=checkbox]), select";

export const isShortcut = (event) =>
  !(event.ctrlKey || event.metaKey || event.altKey || event.target.matches(FORM_FIELDS));

export function handleShortcut(event) {
  if (event.key === "Escape" && event.target.matches(FORM_FIELDS)) event.target.blur();
  if (!isShortcut(event)) return;
  const target = [...document.querySelectorAll("[data-key]")].find((node) => node.dataset.key === event.key);
  if (target?.matches(FORM_FIELDS)) target.focus();
  else if (target) target.click();
  else if (event.key === "j" || event.key === "k") moveFocus(event.key === "j" ? 1 : -1);
  else return;
  event.preventDefault();
}

function moveFocus(offset) {
  const nodes = [...document.querySelectorAll("[data-navigable]")].filter((node) => node.checkVisibility());
  const index = nodes.findIndex((node) => node.contains(document.activeElement));
  nodes[index < 0 ? 0 : index + offset]?.focus();
}
