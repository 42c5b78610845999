// The flame graph, for `blame --html` and for the agent's page.

const ROW_PIXELS = 22;
const LEAST_WIDTH = 0.003;
const LEVEL_COLOURS = ["#d5d9de", "#b4c6e0", "#a9d6e5", "#b3e0c8"];
const HELP = "A box is as wide as the delay that it caused. From the top: the cause, the blocker's " +
  "cgroup, its name, and its stack. Choose a box to zoom in; arrow keys move, and Escape zooms out.";

// Nanoseconds, as the commands print them.
export function duration(time) {
  if (time < 1e6) return `${(time / 1e3).toFixed(0)} µs`;
  return time < 1e9 ? `${(time / 1e6).toFixed(1)} ms` : `${(time / 1e9).toFixed(2)} s`;
}

function treeOf(stacks) {
  const root = { name: "all delay", time: 0, depth: 0, children: new Map() };
  for (const [frames, time] of stacks) {
    let node = root;
    node.time += time;
    for (const name of frames) {
      if (!node.children.has(name)) {
        const depth = node.depth + 1;
        node.children.set(name, { name, time: 0, depth, parent: node, children: new Map() });
      }
      node = node.children.get(name);
      node.time += time;
    }
  }
  return root;
}

function colour(node) {
  let hash = 0;
  for (const letter of node.name) hash = (31 * hash + letter.codePointAt(0)) % 1009;
  return LEVEL_COLOURS[node.depth] ?? `hsl(${15 + hash % 35} 90% ${68 + hash % 9}%)`;
}

const pathOf = (node) => node.parent ? [...pathOf(node.parent), node.name] : [];

// Draws `stacks`, each a list of frames and a time. `onZoom` gets the frames that the user zoomed to.
// Returns a function that zooms to as many of such frames as the graph has.
export function flameGraph(container, stacks, onZoom = () => {}) {
  const add = (parent, tag, properties) =>
    parent.appendChild(Object.assign(document.createElement(tag), properties));
  const tools = add(container, "div", { className: "flame-tools" });
  add(tools, "p", { textContent: HELP });
  const matched = add(tools, "span", { ariaLive: "polite" });
  const search = add(tools, "input", { type: "search", placeholder: "Search", ariaLabel: "Search the flame graph" });
  const boxes = add(container, "div", { className: "flame-boxes", role: "group", ariaLabel: "Flame graph" });
  const details = add(container, "p", { className: "flame-details" });
  const root = treeOf(stacks);
  // `rows` has the nodes that are drawn, by depth and from the left.
  let zoomed = root, rows = [];

  const describe = (time) => `${duration(time)} (${(100 * time / (root.time || 1)).toFixed(1)}%)`;
  const matches = (node) => search.value !== "" && node.name.toLowerCase().includes(search.value.toLowerCase());
  const matchedTime = (node) => matches(node) ? node.time
    : [...node.children.values()].reduce((sum, child) => sum + matchedTime(child), 0);

  function neighbour(node, key) {
    const row = rows[node.depth];
    return {
      ArrowLeft: row[row.indexOf(node) - 1],
      ArrowRight: row[row.indexOf(node) + 1],
      ArrowUp: node.parent,
      ArrowDown: rows[node.depth + 1]?.find((it) => it.parent === node),
    }[key];
  }

  function addBox(node, left, width) {
    const title = `${node.name}: ${describe(node.time)}`;
    // The whole graph is one stop for the Tab key.
    const tabIndex = node === zoomed ? 0 : -1;
    const box = add(boxes, "button", { textContent: node.name, title, ariaLabel: title, tabIndex });
    box.classList.toggle("match", matches(node));
    Object.assign(box.style, {
      left: `${100 * left}%`, width: `${100 * width}%`,
      top: `${ROW_PIXELS * node.depth}px`, background: colour(node),
    });
    box.onmouseenter = box.onfocus = () => { details.textContent = title; };
    box.onclick = () => choose(node);
    box.onkeydown = (event) => {
      if (!event.key.startsWith("Arrow") || event.altKey) return;
      event.preventDefault();
      neighbour(node, event.key)?.box.focus();
    };
    node.box = box;
    (rows[node.depth] ??= []).push(node);
  }

  function addTree(node, left) {
    const width = node.time / zoomed.time;
    if (!(width > LEAST_WIDTH)) return;
    addBox(node, left, width);
    for (const child of [...node.children.values()].sort((a, b) => b.time - a.time)) {
      addTree(child, left);
      left += child.time / zoomed.time;
    }
  }

  function addAncestors(node) {
    if (!node.parent) return;
    addAncestors(node.parent);
    addBox(node.parent, 0, 1);
  }

  function draw() {
    boxes.replaceChildren();
    rows = [];
    addAncestors(zoomed);
    addTree(zoomed, 0);
    boxes.style.height = `${ROW_PIXELS * rows.length}px`;
    matched.textContent = search.value && `${describe(matchedTime(root))} matches`;
  }

  function zoom(node) {
    zoomed = node;
    draw();
    node.box?.focus();
  }

  function choose(node) {
    zoom(node);
    onZoom(pathOf(node));
  }

  search.oninput = draw;
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && zoomed !== root) choose(root);
  });
  draw();
  return (frames) => {
    let node = root;
    for (const name of frames) {
      if (!node.children.has(name)) break;
      node = node.children.get(name);
    }
    zoom(node);
  };
}
