// Renders a completion's structured fields. Text is inserted only as text nodes, never as HTML.
"use strict";

const COLORS = ["#e11d48", "#2563eb", "#059669", "#c2410c", "#9333ea", "#0e7490"];
const MAX_BARS = 12;

const getElement = (id) => document.getElementById(id);

function appendElement(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function showImage(url) {
  getElement("figure").hidden = !url;
  getElement("choose").hidden = Boolean(url);
  getElement("annotations").replaceChildren();
  if (url) getElement("image").src = url;
}

getElement("image").onload = ({ target }) =>
  target.style.setProperty("--aspect", target.naturalWidth / target.naturalHeight);

// Coordinates are in pixels after EXIF orientation, as are `naturalWidth` and `naturalHeight`.
function drawAnnotations({ boxes = [], points = [], actions = [] }) {
  const { naturalWidth, naturalHeight } = getElement("image");
  const toPercentX = (x) => `${(100 * x) / naturalWidth}%`;
  const toPercentY = (y) => `${(100 * y) / naturalHeight}%`;
  const annotations = getElement("annotations");

  function addAnnotation(shape, label, x, y) {
    const element = appendElement(annotations, "div", shape);
    element.style.setProperty("--color", COLORS[(annotations.children.length - 1) % COLORS.length]);
    Object.assign(element.style, { left: toPercentX(x), top: toPercentY(y) });
    if (label) appendElement(element, "span", "tag", label);
    return element;
  }

  annotations.replaceChildren();
  for (const { label, box: [x1, y1, x2, y2] } of boxes) {
    const { style } = addAnnotation("box", label, x1, y1);
    Object.assign(style, { width: toPercentX(x2 - x1), height: toPercentY(y2 - y1) });
  }
  for (const { label, point } of points) addAnnotation("point", label, ...point);
  for (const { name, arguments: { x, y } = {} } of actions) {
    const isDrawn = points.some(({ point }) => point[0] === x && point[1] === y);
    if (Number.isFinite(x) && Number.isFinite(y) && !isDrawn) addAnnotation("point", name, x, y);
  }
}

function drawScores(parent, scores) {
  const table = appendElement(parent, "div", "scores");
  const ranked = Object.entries(scores).sort((a, b) => b[1] - a[1]);
  for (const [label, score] of ranked.slice(0, MAX_BARS)) {
    appendElement(table, "span", "", label);
    appendElement(appendElement(table, "div", "track"), "div", "bar").style.width = `${100 * score}%`;
    appendElement(table, "span", "percent", `${(100 * score).toFixed(1)}%`);
  }
}

function drawFields(parent, { scores, ...otherFields }) {
  if (scores) drawScores(parent, scores);
  for (const [name, value] of Object.entries(otherFields)) {
    if (value?.length !== 0) appendElement(parent, "pre", "", `${name}: ${JSON.stringify(value)}`);
  }
}
