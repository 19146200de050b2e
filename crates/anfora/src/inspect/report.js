"use strict";
// Names come from the model, so everything is added as text, never as markup.
const report = JSON.parse(document.getElementById("data").textContent);
const kernels = report.kernels.map((kernel, number) => ({ ...kernel, number, kind: kernel.summary.split(" ")[0] }));
const $ = (id) => document.getElementById(id);
const total = (items, key) => items.reduce((sum, item) => sum + item[key], 0);
const largest = (items, key) => items.reduce((most, item) => Math.max(most, item[key]), 0);
const stepTime = total(kernels, "seconds");

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fill(document.createElementNS($("chart").namespaceURI, tag), attributes, children);
const replace = (node, ...children) => (node.replaceChildren(), (node.scrollTop = 0), fill(node, {}, children));

function scaled(value, step, units) {
  if (!Number.isFinite(value)) return "";
  let at = 0;
  while (value >= 999.5 && at < units.length - 1) [value, at] = [value / step, at + 1];
  return `${Number(value.toPrecision(3))} ${units[at]}`;
}
const time = (seconds) => scaled(seconds * 1e6, 1000, ["µs", "ms", "s"]);
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB"]);
const speed = (flops, seconds) => (flops ? scaled(flops / seconds / 1e6, 1000, ["MFLOP/s", "GFLOP/s", "TFLOP/s"]) : "");
const share = (seconds) => `${((100 * seconds) / (stepTime || 1)).toFixed(1)}%`;
const ofPeak = (flops, seconds) => (flops && seconds ? `${((100 * flops) / seconds / report.peak).toFixed(0)}%` : "");
// An origin is an ONNX node, or a line of Python "in" its module, or a few plain words.
const brief = (origin) => origin.replaceAll("the gradient of ", "∇ ")
  .replace(/^((?:∇ )*).*?, node `(.*)` \(\w+\)$/, "$1$2")
  .replace(/^((?:∇ )*).*\.py:\d+, in (\S+) \(\w+\).*$/, "$1$2")
  .replace(/^((?:∇ )*).*[/\\]([^/\\]*\.py:\d+)/, "$1$2");
// A matmul that also updates its parameter goes by its layer, since exporters give weights no useful names.
const label = (kernel) => brief(kernel.origins.find((origin) => !/^the (update of|optimizer$)/.test(origin)) ?? kernel.origins[0] ?? kernel.kind)
  .replace(/^the update of `(.*)`$/, "Δ $1");

// The end of a name, after its marks and the number of its layer.
function tail(text, length) {
  if (text.length <= length) return text;
  const start = text.match(/^([∇Δ] )*/)[0] + (text.slice(0, 6 - length).match(/[./](\d+)[./]/)?.[1] ?? "");
  return `${start}…${text.slice(start.length + 1 - length)}`;
}

function choose(...nodes) {
  for (const node of document.querySelectorAll("main .chosen")) node.classList.remove("chosen");
  for (const node of nodes) node.classList.add("chosen");
}

function showKernel(kernel) {
  const facts = [`${time(kernel.seconds)} (${share(kernel.seconds)})`, speed(kernel.flops, kernel.seconds), `${size(kernel.bytes)} moved`, `${size(kernel.live)} alive`];
  replace($("detail"), html("h2", {}, `Kernel ${kernel.number}`), html("p", {}, facts.filter(Boolean).join(" · ")),
    html("b", {}, "Does the work of"), html("ul", {}, kernel.origins.map((origin) => html("li", { title: origin }, brief(origin)))), html("pre", {}, kernel.code));
}

// The table of kernels.
const columns = [
  ["#", (kernel) => -kernel.number, (kernel) => kernel.number],
  ["Kind", null, (kernel) => kernel.kind],
  ["Layer", null, (kernel) => tail(label(kernel), 48) + (kernel.origins.length > 1 ? ` +${kernel.origins.length - 1}` : "")],
  ["Time", (kernel) => kernel.seconds, (kernel) => time(kernel.seconds)],
  ["Share", (kernel) => kernel.seconds, (kernel) => share(kernel.seconds)],
  ["Speed", (kernel) => kernel.flops / kernel.seconds || 0, (kernel) => speed(kernel.flops, kernel.seconds)],
  ["Of peak", (kernel) => kernel.flops / kernel.seconds || 0, (kernel) => ofPeak(kernel.flops, kernel.seconds)],
  ["Bytes", (kernel) => kernel.bytes, (kernel) => size(kernel.bytes)],
];
let sortKey = columns[3][1];

function listKernels() {
  const wanted = $("filter").value.toLowerCase();
  const shown = kernels.filter((kernel) => [kernel.summary, ...kernel.origins].some((text) => text.toLowerCase().includes(wanted)));
  shown.sort((a, b) => sortKey(b) - sortKey(a));
  $("selection").textContent = `${shown.length} kernels, ${time(total(shown, "seconds"))}, ${share(total(shown, "seconds"))} of the time`;
  const row = (kernel) => html("tr", { class: "pick", click: (event) => (choose(event.currentTarget), showKernel(kernel)) },
    columns.map(([name, key, text]) => html("td", { class: key ? "number" : name === "Layer" ? "name" : "" }, text(kernel))));
  replace($("kernel-rows"), shown.map(row));
  for (const [at, heading] of [...$("kernel-head").querySelectorAll("th")].entries()) heading.classList.toggle("sorted", columns[at][1] === sortKey);
  if (shown.length) $("kernel-rows").firstChild.click();
  else replace($("detail"), html("p", { class: "note" }, "No kernel matches."));
}

function drawKernels() {
  const heading = ([name, key]) => html("th", key ? { class: "number pick", click: () => ((sortKey = key), listKernels()) } : {}, name);
  replace($("kernel-head"), html("tr", {}, columns.map(heading)));
  $("filter").oninput = listKernels;
  listKernels();
}

// The graph: each kernel goes in the first row with room below all that it reads.
function drawGraph() {
  const [width, height, across, down, perRow] = [186, 36, 198, 56, 4];
  const [filled, places, edges] = [[], [], []];
  for (const kernel of kernels) {
    const latest = kernel.after.reduce((best, at) => (places[at].row >= best.row ? places[at] : best), { row: -1, column: 0 });
    let row = Math.max(latest.row + 1, filled.length - 3);
    while (filled[row]?.size === perRow) row++;
    const free = [...Array(perRow).keys()].filter((column) => !filled[row]?.has(column));
    const column = free.sort((a, b) => Math.abs(a - latest.column) - Math.abs(b - latest.column))[0];
    (filled[row] ??= new Set()).add(column);
    places.push({ row, column, x: 4 + column * across, y: 4 + row * down });
  }
  // What nearly everything reads, such as the learning rate, would hide the rest.
  const readers = kernels.map(() => 0);
  for (const kernel of kernels) for (const from of kernel.after) readers[from]++;
  for (const kernel of kernels) {
    for (const from of kernel.after) {
      const [a, b] = [places[from], places[kernel.number]];
      const [x1, y1, x2, y2] = [a.x + width / 2, a.y + height, b.x + width / 2, b.y];
      const bow = b.row - a.row > 1 && a.column === b.column ? width * 0.7 : 0;
      const d = `M${x1} ${y1}C${x1 + bow} ${y1 + 18} ${x2 + bow} ${y2 - 18} ${x2} ${y2}`;
      edges.push({ ends: [from, kernel.number], path: svg("path", { d, class: readers[from] > 24 ? "common" : b.row - a.row > 6 ? "long" : "" }) });
    }
  }
  const slowest = largest(kernels, "seconds") || 1;
  const boxes = kernels.map((kernel) => {
    const { x, y } = places[kernel.number];
    const click = (event) => {
      choose(event.currentTarget, ...edges.filter((edge) => edge.ends.includes(kernel.number)).map((edge) => edge.path));
      showKernel(kernel);
    };
    const fused = kernel.origins.length > 1 ? `, ${kernel.origins.length} fused` : "";
    return svg("g", { class: kernel.kind === "matmul" ? "pick matmul" : "pick", transform: `translate(${x} ${y})`, click },
      svg("title", {}, label(kernel)),
      svg("rect", { width, height, rx: 5, style: `--heat: ${8 + 52 * Math.sqrt(kernel.seconds / slowest)}%` }),
      svg("text", { x: 6, y: 14 }, tail(label(kernel), 25)),
      svg("text", { x: 6, y: 29 }, `${kernel.kind}${fused}, ${time(kernel.seconds)}`));
  });
  fill(replace($("drawing"), edges.map((edge) => edge.path), boxes), { viewBox: `0 0 ${perRow * across} ${filled.length * down}` }, []);
}

function drawMemory() {
  const [left, top, width, height] = [70, 24, 820, 320];
  const [limit, bar] = [Math.max(report.arena, largest(kernels, "live"), 1), width / kernels.length];
  const y = (bytes) => top + height * (1 - bytes / limit);
  const grid = [0, 0.25, 0.5, 0.75, 1].flatMap((part) => [
    svg("line", { x1: left, x2: left + width, y1: y(part * limit), y2: y(part * limit) }),
    svg("text", { x: left - 6, y: y(part * limit) + 4, "text-anchor": "end" }, size(part * limit)),
  ]);
  const bars = kernels.map((kernel) => svg("rect",
    { class: "pick", x: left + kernel.number * bar, width: bar, y: y(kernel.live), height: y(0) - y(kernel.live), click: (event) => (choose(event.currentTarget), showKernel(kernel)) },
    svg("title", {}, `${label(kernel)}: ${size(kernel.live)}`)));
  replace($("chart"), grid, bars,
    svg("text", { x: left, y: top - 8 }, `Arena ${size(report.arena)}; at most ${size(largest(kernels, "live"))} of it alive`),
    svg("text", { x: left, y: y(0) + 18 }, "first kernel"),
    svg("text", { x: left + width, y: y(0) + 18, "text-anchor": "end" }, "last kernel"));
  const peak = kernels.find((kernel) => kernel.live === largest(kernels, "live"));
  if (peak) choose(bars[peak.number]), showKernel(peak);
}

// Myers' difference. Lines are compared without the numbers of values, which every insertion shifts.
function difference(before, after) {
  const [a, b] = [before, after].map((lines) => lines.map((line) => line.replace(/\b[uvp]\d+\b/g, "_")));
  const fronts = [];
  const fromAbove = (d, k) => k === -d || (k !== d && fronts[d - 1][k + d - 2] < fronts[d - 1][k + d]);
  for (let d = 0; d <= 4000; d++) {
    fronts.push(new Int32Array(2 * d + 1));
    for (let k = -d; k <= d; k += 2) {
      let x = d === 0 ? 0 : fromAbove(d, k) ? fronts[d - 1][k + d] : fronts[d - 1][k + d - 2] + 1;
      while (x < a.length && x - k < b.length && a[x] === b[x - k]) x++;
      fronts[d][k + d] = x;
      if (x < a.length || x - k < b.length) continue;
      const lines = [];
      for (; d >= 0; d--) {
        const added = d > 0 && fromAbove(d, k);
        const start = d === 0 ? 0 : added ? fronts[d - 1][k + d] : fronts[d - 1][k + d - 2] + 1;
        while (x > start) lines.push([" ", after[--x - k]]);
        if (d > 0) lines.push(added ? ["+", after[x - k++ - 1]] : ["-", before[(k--, --x)]]);
      }
      return lines.reverse();
    }
  }
  return [...before.map((line) => ["-", line]), ...after.map((line) => ["+", line])];
}

const LINES_AT_ONCE = 400;

function showPass(pass) {
  const lines = difference(report.texts[pass.before].split("\n"), report.texts[pass.after].split("\n"));
  const isNear = (at) => lines.slice(Math.max(at - 2, 0), at + 3).some(([mark]) => mark !== " ");
  const shown = lines.flatMap(([mark, line], at) => {
    if (isNear(at)) return [html("div", { class: { "+": "added", "-": "removed", " ": "" }[mark] }, `${mark} ${line}`)];
    return at > 0 && isNear(at - 1) ? [html("div", { class: "gap" }, "⋯")] : [];
  });
  const whole = html("details", { toggle: () => whole.lastChild.replaceChildren(report.texts[pass.after]) },
    html("summary", {}, "The whole graph after it"), html("pre", {}));
  const changes = html("pre", {}, shown.splice(0, LINES_AT_ONCE));
  const more = html("button", { click: () => (changes.append(...shown.splice(0, LINES_AT_ONCE)), (more.hidden = !shown.length)) }, "Show more");
  more.hidden = !shown.length;
  replace($("detail"), html("h2", {}, pass.name), html("p", { class: "note" }, pass.summary), whole,
    changes.firstChild ? changes : html("p", {}, "It changed nothing."), more);
}

function drawPasses() {
  const counts = report.texts.map((text) => text.split("\n").length);
  // The first pass of a phase is compared with the end of the last, so what it did not do is the phase's.
  const entries = report.passes.flatMap((pass) => {
    if (!pass.heading) return [pass];
    const start = pass.firings.length || pass.name === "specialise" ? pass.before : pass.after;
    return [{ ...pass, name: pass.heading, stage: "", summary: "", seconds: NaN, firings: [], after: start }, { ...pass, heading: null, before: start }];
  });
  const style = (pass) => (pass.heading ? "pick heading" : pass.before === pass.after ? "pick idle" : "pick");
  const rows = entries.map((pass) =>
    html("tr", { class: style(pass), click: (event) => (choose(event.currentTarget), showPass(pass)) },
      html("td", {}, pass.name), html("td", {}, pass.stage), html("td", { class: "number" }, time(pass.seconds)),
      html("td", { class: "number" }, pass.before === pass.after ? "" : `${counts[pass.before]} → ${counts[pass.after]}`),
      html("td", {}, pass.firings.map(([rule, count]) => `${rule}\u00a0×${count}`).join(", "))));
  replace($("pass-rows"), rows);
  (rows.filter((row) => row.className === "pick").find((row) => row.lastChild.textContent) ?? rows[1])?.click();
}

const views = { kernels: drawKernels, graph: drawGraph, memory: drawMemory, passes: drawPasses };
function route() {
  const view = Object.hasOwn(views, location.hash.slice(1)) ? location.hash.slice(1) : "kernels";
  for (const section of document.querySelectorAll("section")) section.hidden = section.dataset.view !== view;
  for (const link of document.querySelectorAll("nav a")) link.classList.toggle("chosen", link.hash === `#${view}`);
  replace($("detail"), html("p", { class: "note" }, "Choose an item to see it here."));
  views[view]();
}

$("title").textContent = report.title;
replace($("figures"), [
  [time(stepTime), `in kernels, each the least of ${report.runs} runs`],
  [kernels.length, "kernels"],
  [speed(total(kernels, "flops"), stepTime) || "0", "overall"],
  [speed(report.peak, 1), "peak, that of a large matmul"],
  [size(report.arena), "arena"],
  [size(report.weights), "parameters, buffers and optimizer state"],
  [size(report.batch), "inputs and outputs"],
  [time(total(report.passes, "seconds")), "in passes"],
].map(([figure, meaning]) => html("span", {}, html("b", {}, figure), meaning)));
addEventListener("hashchange", route);
route();
