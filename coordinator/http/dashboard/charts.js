import {clock, element, faint, whole} from './parts.js';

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

const COLOURS = 6;

// Each of `series` has a name and points [x, y]. `marks` are dashed lines, each with an x.
function plot(title, allSeries, {describeX, marks = [], fromZero}) {
  const series = allSeries.map(({name, points}, i) =>
    ({name, colour: `series${i % COLOURS}`, points: points.filter(([, value]) => Number.isFinite(value))}));
  const all = series.flatMap(({points}) => points);
  const [xs, values] = [all.map(([at]) => at), all.map(([, value]) => value)];
  const [begin, end] = [Math.min(...xs), Math.max(...xs)];
  if (!(begin < end)) return faint('No figures yet.');
  const levels = ticks(Math.min(fromZero ? 0 : Infinity, ...values), Math.max(...values));
  const x = (at) => LEFT + (RIGHT - LEFT) * (at - begin) / (end - begin);
  const y = (value) => BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels.at(-1) - levels[0]);
  const label = (left, top, anchor, text) => shape('text', {x: left, y: top, 'text-anchor': anchor}, text);

  const grid = levels.flatMap((level) => [
    shape('line', {class: 'grid', x1: LEFT, x2: RIGHT, y1: y(level), y2: y(level)}),
    label(LEFT - 6, y(level) + 4, 'end', level.toLocaleString('en', {notation: 'compact', maximumSignificantDigits: 3})),
  ]);
  const dashes = marks.filter(({at}) => at > begin && at < end).map(({at, kind, text}) =>
    shape('line', {class: `mark ${kind}`, x1: x(at), x2: x(at), y1: TOP, y2: BOTTOM}, shape('title', {}, text)));
  // Repeating the first point makes a dot of a series that has no other.
  const lines = series.filter(({points}) => points.length > 0).map(({colour, points}) =>
    shape('polyline', {class: colour, points: [points[0], ...points].map(([at, value]) => `${x(at)},${y(value)}`).join(' ')}));
  const legend = series.length > 1 ? series.map(({name, colour}) => element('span', colour, name)) : [];
  return element('div', '',
      shape('svg', {class: 'chart', viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: 'img', 'aria-label': title},
          ...grid, ...dashes,
          label(LEFT, HEIGHT - 4, 'start', describeX(begin)), label(RIGHT, HEIGHT - 4, 'end', describeX(end)), ...lines),
      element('div', 'legend', ...legend));
}

// One field of a job's points over time, with a dashed line for each event.
export function chart(points, field, events) {
  const marks = events.filter(({kind}) => kind !== 'changed').map((event) => ({...event, at: event.time}));
  return plot(field, [{points: points.map((point) => [point.time, point[field]])}], {describeX: clock, marks, fromZero: true});
}

// By name, the points [step, value] of the loss, the validations and what a script has logged.
function curvesOf({points, validations}) {
  const curves = new Map();
  const add = (name, step, value) => curves.set(name, [...(curves.get(name) ?? []), [step, value]]);
  for (const {step, loss, metrics} of points) {
    add('loss', step, loss);
    for (const [name, value] of Object.entries(metrics)) add(name === 'loss' ? 'logged loss' : name, step, value);
  }
  for (const validation of validations) {
    for (const name of ['loss', 'accuracy'].filter((each) => each in validation))
      add(`validation ${name}`, validation.step, validation[name]);
  }
  return curves;
}

// A chart by step for each curve that any of the jobs has. Each job has a name and its metrics.
export function chartsByStep(jobs) {
  const curves = jobs.map(({metrics}) => curvesOf(metrics));
  const names = new Set(curves.flatMap((own) => [...own.keys()]));
  if (names.size === 0) return faint('No figures yet.');
  return element('div', 'charts', ...[...names].map((name) => element('div', '', element('h2', '', name),
      plot(name, jobs.map((job, i) => ({name: job.name, points: curves[i].get(name) ?? []})),
          {describeX: (step) => `step ${whole(step)}`}))));
}
