// Everything is built through the DOM, so a name can never become markup.
const byId = (id) => document.getElementById(id);
const stored = (id) => JSON.parse(byId(id).textContent);
const shared = stored("shared");

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
