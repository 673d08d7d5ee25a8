"use strict";
// Names come from the model: they only ever enter the page as text nodes.
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const ROWS_SHOWN = 12;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("chart").namespaceURI, tag), attributes, children);
const breakable = path => path.split(/(?<=\.)/).flatMap(part => [part, html("wbr", {})]);

const formatCount = count => count.toLocaleString("en");
const unitOf = bytes => Math.floor(Math.log2(Math.max(bytes, 1)) / 10);
const unitName = unit => ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][unit];
function formatBytes(bytes) {
  const unit = unitOf(bytes);
  return `${(bytes / 1024 ** unit).toFixed(unit ? 2 : 0)} ${unitName(unit)}`;
}

function drawHeader() {
  document.title = `${data.file}: memory plan`;
  byId("file").append(data.file);
  byId("description").append(...data.description.map(line => html("div", {}, line)));
  const figures = {"Total": data.total, "Budget": data.budget, "Arena": data.arena, "Live at the peak": data.peakLive};
  for (const [name, bytes] of Object.entries(figures))
    if (bytes !== null) byId("figures").append(html("div", {}, html("dt", {}, name), html("dd", {}, formatBytes(bytes))));
  for (const {name} of data.programs) byId("program").add(new Option(name, name, false, name === "step"));
}

/** Multiples of a round number that cut [0, most] into at most `parts`. */
function ticks(most, parts) {
  const power = 10 ** Math.floor(Math.log10(most / parts));
  const step = [1, 2, 5, 10].map(factor => factor * power).find(step => most / step <= parts);
  return Array.from({length: Math.floor(most / step) + 1}, (_, index) => +(index * step).toPrecision(12));
}

function drawChart({live, peak, labels, labelOfCommand}) {
  const chart = byId("chart"), {width, height} = chart.getBoundingClientRect();
  const left = 60, right = width - 8, top = 22, bottom = height - 38;
  const fixed = data.total - data.arena, zoomed = byId("zoom").checked, base = zoomed ? 0 : fixed;
  const budget = data.budget === null ? null : data.budget - fixed + base;
  // A budget far above the plan would flatten the picture.
  const showsBudget = budget !== null && budget <= 2 * (base + data.arena);
  const most = Math.max(base + data.arena, showsBudget ? budget : 0, 8);
  const x = command => left + (right - left) * command / live.length;
  const y = bytes => bottom - (bottom - top) * bytes / most;
  const level = (bytes, style) => svg("line", {class: style, x1: left, x2: right, y1: y(bytes), y2: y(bytes)});
  const shapes = [], legend = [];
  const addToLegend = (swatch, name, size) =>
    legend.unshift(html("li", {}, html("span", swatch), `${name} `, html("span", {class: "quiet"}, size)));

  const unit = unitOf(most);
  for (const tick of ticks(most / 1024 ** unit, 7))
    shapes.push(level(tick * 1024 ** unit, "grid"),
      svg("text", {x: left - 6, y: y(tick * 1024 ** unit) + 4, "text-anchor": "end"}, `${tick} ${unitName(unit)}`));
  for (const tick of ticks(live.length, Math.max(width / 90, 2)).filter(Number.isInteger))
    shapes.push(svg("text", {x: x(tick), y: bottom + 16, "text-anchor": x(tick) > right - 20 ? "end" : "middle"}, formatCount(tick)));
  shapes.push(svg("text", {x: (left + right) / 2, y: height - 4, "text-anchor": "middle"}, "commands, in program order"));

  let floor = 0;
  for (const [number, {name, bytes}] of data.fixedParts.entries()) {
    if (zoomed || !bytes) continue;
    const color = `var(--part${number})`;
    shapes.push(svg("rect", {x: left, y: y(floor + bytes), width: right - left, height: y(0) - y(bytes), fill: color}));
    addToLegend({class: "swatch", style: `background: ${color}`}, name, formatBytes(bytes));
    floor += bytes;
  }

  // Where commands outnumber pixels, a column shows the largest of its commands.
  const perColumn = Math.ceil(live.length / (right - left));
  let outline = `M${left},${y(base)}`;
  for (let first = 0; first < live.length; first += perColumn) {
    const column = live.slice(first, first + perColumn);
    outline += `V${y(base + Math.max(...column))}H${x(first + column.length)}`;
  }
  shapes.push(svg("path", {d: `${outline}V${y(base)}Z`, fill: "var(--live)"}), level(base + data.arena, "arena"));
  addToLegend({class: "swatch", style: "background: var(--live)"}, "temporaries", `up to ${formatBytes(live[peak])}`);
  addToLegend({class: "swatch arena"}, "top of the arena", formatBytes(base + data.arena));
  if (showsBudget) {
    shapes.push(level(budget, "budget"));
    addToLegend({class: "swatch budget"}, zoomed ? "budget, less the fixed parts" : "budget", formatBytes(budget));
  }

  const cursor = svg("line", {class: "cursor", y1: top, y2: bottom, visibility: "hidden"});
  const peakX = x(peak + 0.5), peakY = y(base + live[peak]);
  shapes.push(cursor, svg("circle", {cx: peakX, cy: peakY, r: 5}),
    svg("text", {class: "label", x: Math.min(Math.max(peakX, left + 50), right - 50), y: peakY - 10, "text-anchor": "middle"},
      `peak ${formatBytes(base + live[peak])}`));
  chart.replaceChildren(...shapes);
  byId("legend").replaceChildren(...legend);

  function read(command) {
    byId("reading").replaceChildren(
      html("b", {}, `${command === peak ? "The peak, command" : "Command"} ${formatCount(command + 1)}`),
      ` of ${formatCount(live.length)}: ${formatBytes(live[command])} of temporaries, ${formatBytes(fixed + live[command])} in all`,
      html("br", {}), html("span", {class: "quiet"}, ...breakable(labels[labelOfCommand[command]])));
  }
  chart.onpointermove = event => {
    const share = (event.clientX - chart.getBoundingClientRect().left - left) / (right - left);
    const command = Math.min(Math.max(Math.floor(share * live.length), 0), live.length - 1);
    fill(cursor, {x1: x(command + 0.5), x2: x(command + 0.5), visibility: "visible"}, []);
    read(command);
  };
  chart.onpointerleave = () => {
    cursor.setAttribute("visibility", "hidden");
    read(peak);
  };
  read(peak);
}

function drawRows(body, rows) {
  body.replaceChildren(...rows.slice(0, ROWS_SHOWN));
  if (rows.length <= ROWS_SHOWN) return;
  const more = html("button", {}, `Show all ${formatCount(rows.length)}`);
  more.onclick = () => body.replaceChildren(...rows);
  body.append(html("tr", {}, html("td", {colspan: 4}, more)));
}

function drawTables({live, peak, buffers, modules}) {
  const size = bytes => html("td", {class: "number"}, formatBytes(bytes));
  function row(name, otherBytes, bytes) {
    const share = bytes / Math.max(live[peak], 1);
    return html("tr", {}, html("td", {}, ...name), size(otherBytes), size(bytes),
      html("td", {class: "share"}, html("span", {class: "bar", style: `width: ${share * 7}rem`}), `${(100 * share).toFixed(1)}%`));
  }
  drawRows(byId("buffers"), buffers.map(({path, type, bytes, count}) =>
    row([...breakable(path), html("div", {class: "quiet"}, `${formatCount(count)} × ${type}`)], bytes, bytes * count)));
  drawRows(byId("modules"), modules.map(({path, atPeak, most}) => row(breakable(path), most, atPeak)));
}

drawHeader();
if (data.programs.length) {
  const chosen = () => data.programs[byId("program").selectedIndex];
  byId("zoom").onchange = window.onresize = () => drawChart(chosen());
  byId("program").onchange = () => {
    drawTables(chosen());
    drawChart(chosen());
  };
  byId("program").onchange();
}
