// What the report does in a browser. Python computes every score and describes the charts; Plotly draws them.
"use strict";
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const kept = JSON.parse(one("#data").textContent);
const roiMenu = one("#roi");
const escaped = text => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;"); // Plotly reads tags in labels

// Saving

function download(figure, suffix, address) {
  const section = figure.closest("section"), number = all("figure", section).indexOf(figure) + 1;
  Object.assign(document.createElement("a"), { href: address, download: `${section.id}-${number}.${suffix}` }).click();
}

function csvCell(value) {
  if (typeof value !== "string") return Number.isNaN(value) ? "" : String(value ?? "");
  const text = value.replace(/^(?='*[=+\-@\t\r])/, "'"); // or a spreadsheet would run it as a formula
  return /[",\n\r]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

async function save(figure) {
  if (figure.matches(".picture")) return download(figure, "svg", one("img", figure).src);
  if (figure.matches(".chart")) {
    const plot = await draw(figure);
    return download(figure, "svg", await Plotly.toImage(plot, { format: "svg", width: null, height: null }));
  }
  const { columns, data } = figure.table?.() ?? kept[figure.dataset.table];
  const text = [columns, ...data].map(row => row.map(csvCell).join(",") + "\n").join("");
  download(figure, "csv", URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" })));
}

// Tables

function turn(heading) {
  const sign = (heading.ariaSort ?? (heading.matches(".value") ? "ascending" : "")) === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.children) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  return sign;
}

const byNumber = (a, b, sign) => Number.isNaN(a) - Number.isNaN(b) || sign * (a - b) || 0; // blanks go last

function sortTable(heading) {
  const sign = turn(heading), body = heading.closest("table").tBodies[0];
  const text = row => row.cells[heading.cellIndex].textContent;
  const number = row => parseFloat(text(row).replace(/[<,]/g, ""));
  body.append(...[...body.rows].sort(heading.matches(".value")
    ? (a, b) => byNumber(number(a), number(b), sign)
    : (a, b) => sign * text(a).localeCompare(text(b), "en", { numeric: true })));
}

// Charts are drawn when they come into sight, or for printing.

const stale = new Set(all(".chart"));
const sight = new IntersectionObserver(
  changes => changes.forEach(({ target, isIntersecting }) => isIntersecting && stale.has(target) && draw(target)),
  { rootMargin: "300px" },
);

function refresh(figure) {
  stale.add(figure);
  sight.unobserve(figure);
  sight.observe(figure);
}

function inChosenRoi({ data, layout, by_roi: rows }) {
  if (!rows) return { data, layout };
  const roi = roiMenu.value || rows.first, shown = new Set();
  const some = (part, keep) => Object.fromEntries(Object.entries(part).map(([key, value]) => [
    key, Array.isArray(value) ? value.filter((_, index) => keep[index]) : value?.constructor === Object ? some(value, keep) : value,
  ]));
  data = data.map(trace => some(trace, trace.meta.map(name => !roi || name === roi)));
  for (const trace of data) for (const name of trace.y) shown.add(name);
  layout.yaxis.categoryarray = layout.yaxis.categoryarray.filter(name => shown.has(name));
  return { data, layout: { ...layout, height: layout.height + rows.height * Math.max(1, shown.size) } };
}

async function draw(figure) {
  const plot = one(".plot", figure), isNew = !plot.data;
  if (!stale.delete(figure)) return plot;
  const { data, layout } = figure.spec?.() ?? inChosenRoi(structuredClone(kept[figure.dataset.chart]));
  plot.style.height = `${layout.height}px`;
  await Plotly.react(plot, data, layout, { responsive: true, displayModeBar: false, scrollZoom: false });
  if (isNew) for (const [event, handler] of Object.entries(figure.events ?? {})) plot.on(event, handler);
  return plot;
}

// Voxels. `report.explorer` packs the arrays, and says what is in them.

function unpack({ type, bytes }) {
  const text = atob(bytes), raw = new Uint8Array(text.length);
  for (let index = 0; index < raw.length; index++) raw[index] = text.charCodeAt(index);
  return new window[`${type}Array`](raw.buffer);
}

function explore({ subjects, cortex, noun, nouns, layout: base, colours }) {
  const [subjectMenu, modelMenu, list, view] = ["#subject", "#model", "#list", "#view"].map(id => one(id));
  const [brain, cloud, fit, rivals] = ["#brain", "#cloud", "#fit", "#rivals"].map(id => one(id));
  const scores = packed => Float64Array.from(unpack(packed), value => value === -32768 ? NaN : value / 1e4);
  const digits = value => Number.isNaN(value) ? "–" : (value * (1 + 1e-9)).toFixed(3); // a half rounds up
  const fill = (menu, names) => menu.replaceChildren(...names.map(name => new Option(name)));
  const element = (tag, properties, ...children) => {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  };
  let subject, voxels, roiOf, ceiling, r, columns, rows, current, detailed;
  const model = () => modelMenu.selectedIndex;
  const name = row => `${noun} ${voxels[row]}, ${subject.rois[roiOf[row]]}`;
  const layout = (title, x, y, more) => ({
    ...structuredClone(base), height: 380, showlegend: false,
    title: { ...base.title, text: escaped(title), subtitle: { text: escaped(subject.label), font: { size: 12 } } },
    xaxis: { ...base.xaxis, title: { text: escaped(x) } }, yaxis: { ...base.yaxis, title: { text: escaped(y) } }, ...more,
  });

  function chooseSubject() {
    subject = subjects[subjectMenu.selectedIndex];
    [voxels, roiOf, ceiling, r] = [unpack(subject.voxels), unpack(subject.roi), scores(subject.ceiling), subject.r.map(scores)];
    detailed = { rows: unpack(subject.detailed), ranges: unpack(subject.ranges), levels: unpack(subject.levels) };
    columns = [[noun, row => voxels[row]], ["ROI", row => subject.rois[roiOf[row]]]];
    columns.push(...subject.models.map((model, index) => [`r, ${model}`, row => r[index][row]]));
    if (ceiling.some(Number.isFinite)) columns.push(["ceiling's r", row => ceiling[row]]);
    fill(modelMenu, subject.models);
    modelMenu.selectedIndex = subject.best;
    one("#thinned").textContent = subject.note;
    brain.hidden = !subject.brain;
    one("thead", list).replaceChildren(element("tr", {}, ...columns.map(([label], index) =>
      element("th", { scope: "col", className: index > 1 ? "value" : "" }, element("button", {}, label)))));
    current = undefined;
    chooseRows();
  }

  function chooseRows() {
    const roi = subject.rois.indexOf(roiMenu.value);
    rows = Array.from(voxels.keys()).filter(row => !roiMenu.value || roiOf[row] === roi);
    all("thead th", list).forEach(heading => heading.ariaSort = null);
    list.sort(all("thead th", list)[2 + model()]);
    [brain, cloud].forEach(refresh);
    open(rows.includes(current) ? current : rows[0]);
  }

  list.sort = heading => {
    const sign = turn(heading), value = columns[heading.cellIndex][1];
    rows.sort(heading.cellIndex === 1 ? (a, b) => sign * (roiOf[a] - roiOf[b]) : (a, b) => byNumber(value(a), value(b), sign));
    one("figcaption", list).textContent = `${subject.label}. The first ${Math.min(10, rows.length)} of `
      + `${rows.length.toLocaleString("en")} rows, which sort and save as a whole.`;
    one("tbody", list).replaceChildren(...rows.slice(0, 10).map(row => element("tr", {},
      element("th", { scope: "row" }, element("button", { onclick: () => open(row, true) }, `${noun} ${voxels[row]}`)),
      element("th", { scope: "row" }, columns[1][1](row)),
      ...columns.slice(2).map(([label, value]) => {
        const cell = element("td", {}, digits(value(row)));
        cell.dataset.label = label;
        return cell;
      }))));
  };
  list.table = () => ({
    columns: [...columns.map(([label]) => label), "simulated"],
    data: rows.map(row => [...columns.map(([, value]) => value(row)), subject.simulated]),
  });

  function open(row, go = false) {
    view.hidden = (current = row) === undefined;
    if (view.hidden) return;
    const own = r[model()], peers = own.filter((value, other) => roiOf[other] === roiOf[row] && Number.isFinite(value));
    const rank = `, number ${(1 + peers.filter(value => value > own[row]).length).toLocaleString("en")} of ${peers.length.toLocaleString("en")} in its ROI`;
    one("h3", view).textContent = name(row).replace(/^./, letter => letter.toUpperCase());
    one("#number").value = voxels[row];
    one("#facts").textContent = (Number.isNaN(own[row]) ? `It has no r under ${modelMenu.value}.` : `Under ${modelMenu.value} its r is ${digits(own[row])}${rank}.`)
      + (Number.isNaN(ceiling[row]) ? "" : ` Its noise allows an r of ${digits(ceiling[row])}.`)
      + ((fit.hidden = !detailed.rows.includes(row)) ? " Its responses are not in this page; the run's folder has them." : "");
    [fit, rivals].forEach(refresh);
    if (go) view.focus();
  }

  fit.spec = () => {
    const count = subject.images.length, series = layer => {
      const place = layer * detailed.rows.length + detailed.rows.indexOf(current), [low, step] = detailed.ranges.subarray(2 * place);
      return Array.from(detailed.levels.subarray(place * count, (place + 1) * count), level => level === 255 ? NaN : low + level * step);
    };
    one("figcaption", fit).textContent = "A point for each test image. On the line, the prediction is exact.";
    const x = series(0), ends = [Math.min, Math.max].map(end => end(...x.filter(Number.isFinite)));
    return {
      data: [
        { mode: "lines", x: ends, y: ends, line: { color: "#aaa", width: 1 }, hoverinfo: "skip" },
        { mode: "markers", x, y: series(1 + model()), text: subject.images.map(escaped), hoverinfo: "text+x+y", marker: { color: colours[0], opacity: 0.6 } },
      ],
      layout: layout(name(current), "measured response", `predicted by ${modelMenu.value}`),
    };
  };

  rivals.spec = () => {
    const x = r.map(own => own[current]), y = subject.models.map(escaped), made = layout(name(current), "Pearson r on the test images", "");
    return {
      data: [{ type: "bar", orientation: "h", x, y, text: x.map(digits), cliponaxis: false, hoverinfo: "skip", marker: { color: subject.colours } }],
      layout: { ...made, height: 150 + 34 * x.length, yaxis: { ...made.yaxis, type: "category", autorange: "reversed" } },
    };
  };

  cloud.spec = () => {
    const own = r[model()], other = r.length > 1 ? (model() === subject.best ? subject.next : subject.best) : -1;
    const inOrder = rows.toSorted((a, b) => a - b), stride = Math.ceil(rows.length / 2000);
    const shown = inOrder.filter((_, index) => index % stride === 0);
    const [label, x] = other >= 0 ? [`r, ${subject.models[other]}`, r[other]]
      : ceiling.some(Number.isFinite) ? ["the best r that the noise allows", ceiling] : [`${noun} number`, voxels];
    one("figcaption", cloud).textContent = `Click a ${noun} to open it.` + (stride > 1 ? ` One in ${stride} is drawn.` : "")
      + (x === voxels ? "" : " On the line, the two are equal.");
    const xs = shown.map(row => x[row]), ends = x === voxels ? [] : [Math.min, Math.max].map(end => end(...xs.filter(Number.isFinite)));
    return {
      data: [
        { mode: "lines", x: ends, y: ends, line: { color: "#aaa", width: 1 }, hoverinfo: "skip" },
        { mode: "markers", x: xs, y: shown.map(row => own[row]), customdata: shown, text: shown.map(row => escaped(name(row))), hoverinfo: "text+y", marker: { color: colours[0], opacity: 0.6 } },
      ],
      layout: layout(`The ${nouns} of ${roiMenu.value || "every ROI"}`, label, `r, ${modelMenu.value}`),
    };
  };
  cloud.events = { plotly_click: ({ points }) => open(points[0].customdata, true) };

  brain.spec = () => {
    const own = r[model()], places = unpack(subject.brain.rows), chosen = new Map(rows.map(row => [voxels[row], row]));
    const rowAt = Array.from(places, row => chosen.get(voxels[row])), values = rowAt.map(row => own[row] ?? NaN);
    const [x, y, z] = (subject.brain.xyz ?? cortex.xyz).map(unpack), known = values.filter(Number.isFinite);
    const cmin = Math.min(0, ...known), cmax = Math.max(0.01, ...known);
    const scale = { colorscale: "Viridis", cmin, cmax, showscale: true, colorbar: { title: { text: "Pearson r", side: "right" }, thickness: 12, len: 0.7 } };
    const text = rowAt.map((row, index) => row === undefined ? "" : escaped(`${name(row)}: r = ${digits(values[index])}`));
    let data;
    if (subject.brain.xyz) {
      const part = (isKnown, marker) => {
        const some = array => Array.from(array).filter((_, index) => Number.isFinite(values[index]) === isKnown);
        return { type: "scatter3d", mode: "markers", x: some(x), y: some(y), z: some(z), text: some(text), customdata: some(rowAt), hoverinfo: "text", marker: { size: x.length > 500 ? 3 : 6, ...marker } };
      };
      data = [part(false, { color: "#ccc", opacity: 0.3 }), part(true, { color: known, ...scale })];
    } else {
      const [i, j, k] = cortex.faces.map(unpack), depth = unpack(cortex.depth);
      const { colorscale, ...bar } = scale, colour = value => cortex.colours[Math.round(255 * (value - cmin) / (cmax - cmin))];
      const vertexcolor = values.map((value, index) => Number.isNaN(value) ? (depth[index] ? "#a8a8a8" : "#d4d4d4") : colour(value));
      data = [
        { type: "mesh3d", x, y, z, i, j, k, vertexcolor, text, customdata: rowAt, hoverinfo: "text", lighting: { ambient: 0.75, diffuse: 0.4, specular: 0 } },
        { type: "scatter3d", mode: "markers", x: [null], y: [null], z: [null], marker: { color: [cmin], colorscale, ...bar } }, // the colour bar
      ];
    }
    const axis = title => ({ visible: !!subject.brain.xyz, title: { text: title } });
    const annotations = subject.brain.xyz ? [] : [[-1, "L"], [1, "R"]].map(([side, text]) => ({ x: 85 * side, y: -40, z: 75, text, showarrow: false }));
    const eye = subject.brain.xyz ? { x: 1.2, y: -1.9, z: 0.8 } : { x: 0, y: -1.6, z: -0.35 };
    const scene = { aspectmode: "data", dragmode: "turntable", xaxis: axis("x"), yaxis: axis("y"), zaxis: axis("z"), annotations, camera: { eye } };
    return { data, layout: layout(`r of ${modelMenu.value}`, "", "", { scene, uirevision: subject.label, margin: { l: 0, r: 0, t: 60, b: 0 } }) };
  };
  // In a scene, Plotly misses a quick click and takes the start of a drag for one, so a click opens what is hovered.
  let pointed, start;
  brain.events = {
    plotly_hover: ({ points: [point] }) => pointed = point.data.customdata?.[point.pointNumber],
    plotly_unhover: () => pointed = undefined,
  };
  brain.firstElementChild.addEventListener("pointerdown", event => start = event, true);
  brain.firstElementChild.addEventListener("pointerup", event => {
    const isClick = start && Math.hypot(event.x - start.x, event.y - start.y) < 4;
    if (isClick) setTimeout(() => pointed != null && open(pointed, true), 100); // a tap has had no hover yet
  }, true);

  one("form", view).onsubmit = event => {
    event.preventDefault();
    const input = one("#number"), row = rows.find(row => voxels[row] === input.valueAsNumber) ?? voxels.indexOf(input.valueAsNumber);
    if (row < 0) one("#facts").textContent = `This page has no ${noun} ${input.value}.`;
    else open(row);
  };
  fill(subjectMenu, subjects.map(each => each.name));
  subjectMenu.onchange = chooseSubject;
  for (const menu of [modelMenu, roiMenu]) menu.addEventListener("change", chooseRows);
  chooseSubject();
}

// Wiring

document.addEventListener("click", async ({ target }) => {
  const figure = target.closest("figure");
  if (target.matches(".save")) save(figure);
  if (target.matches("thead button")) (figure.sort ?? sortTable)(target.parentNode);
  if (target.matches(".copy")) {
    getSelection().selectAllChildren(target.previousElementSibling);
    await navigator.clipboard?.writeText(getSelection().toString()).then(() => target.textContent = "Copied", () => {});
  }
});

roiMenu.addEventListener("change", () => {
  for (const part of all("[data-roi]")) part.hidden = !!roiMenu.value && part.dataset.roi !== roiMenu.value;
  all("[data-chart]").forEach(refresh);
});

let folded = [];
addEventListener("beforeprint", () => {
  for (const fold of folded = all("details:not([open])")) fold.open = true;
  for (const figure of [...stale]) if (!figure.closest("[hidden]")) draw(figure);
});
addEventListener("afterprint", () => folded.forEach(fold => fold.open = false));

if (one("#explorer")) explore(kept[one("#explorer").dataset.explorer]);
all(".chart").forEach(refresh);
