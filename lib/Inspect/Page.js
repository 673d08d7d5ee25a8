"use strict";
// Names come from the model: they only ever enter the page as text nodes.
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const ROWS_SHOWN = 12;
let device = data.devices[0];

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
  document.title = `${data.file}: plan`;
  byId("file").append(data.file);
  byId("description").append(...data.description.map(line => html("div", {}, line)));
}

function drawFigures() {
  const figures = {"Total": device.total, "Budget": device.budget, "Arena": device.arena, "Live at the peak": device.peakLive};
  byId("figures").replaceChildren(...Object.entries(figures).filter(([, bytes]) => bytes !== null)
    .map(([name, bytes]) => html("div", {}, html("dt", {}, name), html("dd", {}, formatBytes(bytes)))));
  byId("program").replaceChildren(...device.programs.map(({name}) => new Option(name, name, false, name === "step")));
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
  const fixed = device.total - device.arena, zoomed = byId("zoom").checked, base = zoomed ? 0 : fixed;
  const budget = device.budget === null ? null : device.budget - fixed + base;
  // A budget far above the plan would flatten the picture.
  const showsBudget = budget !== null && budget <= 2 * (base + device.arena);
  const most = Math.max(base + device.arena, showsBudget ? budget : 0, 8);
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
  for (const [number, {name, bytes}] of device.fixedParts.entries()) {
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
  shapes.push(svg("path", {d: `${outline}V${y(base)}Z`, fill: "var(--live)"}), level(base + device.arena, "arena"));
  addToLegend({class: "swatch", style: "background: var(--live)"}, "temporaries", `up to ${formatBytes(live[peak])}`);
  addToLegend({class: "swatch arena"}, "top of the arena", formatBytes(base + device.arena));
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

const KINDS = {forward: "forward", backward: "backward", both: "forward and backward",
  weights: "weight gradients", other: "counts and update"};
const formatTime = milliseconds => `${+milliseconds.toPrecision(3)} ms`;

function drawStages() {
  byId("pipeline").hidden = false;
  const number = text => html("td", {class: "number"}, text);
  byId("stages").append(...data.stages.map((stage, index) =>
    html("tr", {}, html("td", {}, `Stage ${index}`, html("div", {class: "quiet"}, ...breakable(stage.modules))),
      number(stage.device), number(formatTime(stage.time)), number(formatBytes(stage.sent)))));
  byId("kinds").append(...Object.entries(KINDS).map(([kind, name]) => html("li", {}, html("span", {class: `swatch ${kind}`}), name)));
  for (const index of data.devices.keys()) byId("device").add(new Option(index));
}

function drawTimeline() {
  const chart = byId("timeline"), lane = 30, bottom = lane * data.devices.length;
  chart.style.height = `${bottom + 22}px`;
  const left = 70, right = chart.getBoundingClientRect().width - 24;
  const x = time => left + (right - left) * time / data.time;
  const shapes = data.devices.map((_, index) => svg("text", {x: 0, y: lane * index + 18}, `device ${index}`));
  for (const tick of ticks(data.time, Math.max((right - left) / 90, 2)))
    shapes.push(svg("line", {class: "grid", x1: x(tick), x2: x(tick), y1: 0, y2: bottom}),
      svg("text", {x: x(tick), y: bottom + 16, "text-anchor": "middle"}, formatTime(tick)));
  for (const span of data.timeline) {
    const width = x(span.end) - x(span.begin), y = lane * span.device + 2;
    const which = span.microBatch === null ? "" : ` of micro-batch ${span.microBatch}`;
    shapes.push(svg("rect", {class: span.kind, x: x(span.begin), y, width: width > 3 ? width - 1 : width, height: lane - 6},
      svg("title", {}, `${KINDS[span.kind]}${which}: ${formatTime(span.end - span.begin)}`)));
    if (which && width > 9 * String(span.microBatch).length + 2)
      shapes.push(svg("text", {class: "count", x: x(span.begin) + width / 2, y: y + 16, "text-anchor": "middle"}, span.microBatch));
  }
  chart.replaceChildren(...shapes);
}

function drawPictures() {
  if (data.devices.length > 1) drawTimeline();
  if (device.programs.length) drawChart(device.programs[byId("program").selectedIndex]);
}

function drawProgram() {
  if (device.programs.length) drawTables(device.programs[byId("program").selectedIndex]);
  drawPictures();
}

function drawDevice() {
  device = data.devices[Math.max(byId("device").selectedIndex, 0)];
  drawFigures();
  drawProgram();
}

drawHeader();
if (data.devices.length > 1) drawStages();
byId("zoom").onchange = window.onresize = drawPictures;
byId("program").onchange = drawProgram;
byId("device").onchange = drawDevice;
drawDevice();
