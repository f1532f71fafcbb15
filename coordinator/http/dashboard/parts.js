// The pieces that the pages are made of. Strings become text nodes, so users' text is never markup.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export const badge = (state) => element('span', `badge ${state}`, state);
export const faint = (text) => element('span', 'faint', text);
export const clock = (time) => new Date(time * 1000).toLocaleTimeString([], {hourCycle: 'h23'});
export const whole = (value) => Math.round(value).toLocaleString('en');
export const short = (value) => value === null ? 'not finite' : String(Number(value.toPrecision(4)));
export const isFinal = (job) => ['succeeded', 'failed', 'cancelled'].includes(job.state);
export const fractionDone = (job) => (job.progress?.step ?? 0) / (job.plan?.total_steps || Infinity);

export function duration(seconds) {
  if (seconds < 100) return `${Math.round(seconds)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function jobLink(id) {
  if (!id) return '';
  return Object.assign(element('a', '', id), {href: `#job/${encodeURIComponent(id)}`});
}

export function bar(fractions) {
  const parts = Object.entries(fractions).map(([name, fraction]) => {
    const part = element('span', name);
    part.style.width = `${100 * fraction}%`;
    return part;
  });
  return element('div', 'bar', ...parts);
}

export function figures(values) {
  const shown = Object.entries(values).filter(([, value]) => value !== undefined);
  return element('div', 'figures',
      ...shown.map(([name, value]) => element('div', '', faint(name), element('b', '', value))));
}

export function table(titles, rows, ifEmpty) {
  if (rows.length === 0) return faint(ifEmpty);
  const row = (tag, cells) => element('tr', '', ...cells.map((cell) => element(tag, '', cell)));
  return element('table', '', row('th', titles), ...rows.map((cells) => row('td', cells)));
}

export function timeline(events, withJobs = false) {
  const rows = events.map((event) => [clock(event.time), badge(event.kind), withJobs ? jobLink(event.job_id) : '', event.text]);
  return table(['Time', 'Event', withJobs ? 'Job' : '', ''], rows, 'Nothing has happened yet.');
}

// Adds a card to the page, and returns the element to fill.
export function card(page, id, title, {wide = false, scroll = false} = {}) {
  const body = Object.assign(element('div', scroll ? 'scroll' : ''), {id});
  page.append(element('section', wide ? 'wide' : '', title && element('h2', '', title), body));
  return body;
}

// Changes only what differs, so that a click, a selection and the focus survive an update.
export function show(parent, ...children) {
  children.forEach((child, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(child);
    else if (old.isEqualNode(child)) return;
    else if (old.firstChild && old.cloneNode().isEqualNode(child.cloneNode())) show(old, ...child.childNodes);
    else old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}
