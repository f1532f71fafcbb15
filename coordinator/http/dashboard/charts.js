import {clock, faint} from './parts.js';

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [580, 190, 52, 572, 10, 168];

function shape(tag, attributes, ...children) {
  const node = document.createElementNS('http://www.w3.org/2000/svg', tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Round values that enclose the range.
function ticks(low, high) {
  const rough = (high - low || 1) / 4;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * unit >= rough) * unit;
  const first = Math.floor(low / step);
  const count = Math.max(2, Math.ceil(high / step) - first + 1);
  return Array.from({length: count}, (_, i) => (first + i) * step);
}

// One field of a job's points over time, with a dashed line for each event.
export function chart(allPoints, field, events) {
  const points = allPoints.filter((point) => Number.isFinite(point[field]));
  if (points.length < 2) return faint('No figures yet.');
  const values = points.map((point) => point[field]);
  const levels = ticks(Math.min(0, ...values), Math.max(...values));
  const [begin, end] = [points[0].time, points.at(-1).time];
  const x = (time) => LEFT + (RIGHT - LEFT) * (time - begin) / (end - begin);
  const y = (value) => BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels.at(-1) - levels[0]);
  const label = (left, top, anchor, text) => shape('text', {x: left, y: top, 'text-anchor': anchor}, text);

  const grid = levels.flatMap((level) => [
    shape('line', {class: 'grid', x1: LEFT, x2: RIGHT, y1: y(level), y2: y(level)}),
    label(LEFT - 6, y(level) + 4, 'end', level.toLocaleString('en', {notation: 'compact', maximumSignificantDigits: 3})),
  ]);
  const marks = events.filter(({time, kind}) => kind !== 'changed' && time > begin && time < end).map((event) =>
    shape('line', {class: `mark ${event.kind}`, x1: x(event.time), x2: x(event.time), y1: TOP, y2: BOTTOM},
        shape('title', {}, event.text)));
  return shape('svg', {class: 'chart', viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: 'img', 'aria-label': field},
      ...grid, ...marks,
      label(LEFT, HEIGHT - 4, 'start', clock(begin)), label(RIGHT, HEIGHT - 4, 'end', clock(end)),
      shape('polyline', {points: points.map((point) => `${x(point.time)},${y(point[field])}`).join(' ')}));
}
