// Pages are built from nodes and never from HTML strings, so that users' text stays text.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) {
    if (child !== false && child != null) node.append(child);
  }
  return node;
}

export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Makes `parent` show `children`, touching only what differs, so that focus and selection survive a refresh. */
export function render(parent, ...children) {
  patchChildren(parent, h("div", {}, ...children));
}

function patchChildren(parent, wanted) {
  const keyOf = (node) => node.dataset?.key;
  const nodes = [...wanted.childNodes];
  const keys = new Set(nodes.map(keyOf));
  const keyed = new Map();
  for (const child of [...parent.childNodes].filter(keyOf)) {
    if (keys.has(keyOf(child))) keyed.set(keyOf(child), child);
    else child.remove();
  }
  let place = parent.firstChild;
  for (const node of nodes) {
    const alike = place && !keyOf(place) && place.nodeName === node.nodeName;
    const present = keyOf(node) ? keyed.get(keyOf(node)) : alike && place;
    if (present) patch(present, node);
    if (present && present === place) place = place.nextSibling;
    else parent.insertBefore(present || node, place);
  }
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function patch(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = wanted.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, wanted);
}
