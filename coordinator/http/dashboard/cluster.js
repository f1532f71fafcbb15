import {badge, bar, card, clock, duration, element, figures, fractionDone, isFinal, jobLink, short, show, table, timeline, whole}
  from './parts.js';

function health({gpu_health: gpu}) {
  if (!gpu) return '';
  const gigabytes = (bytes) => (bytes / 2 ** 30).toFixed(1);
  return [
    'utilization_percent' in gpu && `${gpu.utilization_percent}% busy`,
    'memory_used_bytes' in gpu && `${gigabytes(gpu.memory_used_bytes)} of ${gigabytes(gpu.memory_total_bytes)} GiB`,
    'temperature_celsius' in gpu && `${gpu.temperature_celsius} °C`,
    gpu.ecc_errors > 0 && `${gpu.ecc_errors} ECC errors`,
    gpu.xid_errors?.length > 0 && `Xid ${gpu.xid_errors.join(', ')}`,
  ].filter(Boolean).join(' · ');
}

function workerTable(workers) {
  const order = new Intl.Collator('en', {numeric: true}).compare;
  const sorted = [...workers].sort((a, b) => order(a.host, b.host) || order(a.name, b.name));
  const rows = sorted.map((worker, i) => [
    worker.host === sorted[i - 1]?.host ? '' : worker.host,
    worker.name, badge(worker.state), jobLink(worker.job_id), worker.device?.description ?? '', health(worker),
  ]);
  return table(['Host', 'Worker', 'State', 'Job', 'Device', 'GPU health'], rows, 'No workers. Start ddp-worker.');
}

const chosen = new Set();  // The ids of the jobs to compare.

function choice(id) {
  const box = Object.assign(element('input'), {type: 'checkbox', value: id, checked: chosen.has(id)});
  box.setAttribute('aria-label', `Compare job ${id}`);
  box.addEventListener('change', () => box.checked ? chosen.add(id) : chosen.delete(id));
  return box;
}

function compareButton() {
  const button = Object.assign(element('button', '', 'Compare the ticked jobs'), {id: 'compare'});
  button.addEventListener('click', () => chosen.size > 0 && (location.hash = `#compare/${[...chosen].join(',')}`));
  return button;
}

const JOB_TITLES = ['Job', 'Name', 'Owner', 'State'];
const jobCells = (job) => [element('span', '', choice(job.id), jobLink(job.id)), job.spec.name, job.owner, badge(job.stall ? 'stalled' : job.state)];

function activeTable(jobs) {
  const rows = jobs.map((job) => [
    ...jobCells(job), job.members.length, bar({compute: fractionDone(job)}),
    ...(job.progress ? [short(job.progress.loss), whole(job.stall ? 0 : job.progress.samples_per_second), duration(job.progress.seconds_left)]
                     : ['', '', '']),
  ]);
  return table([...JOB_TITLES, 'Workers', 'Progress', 'Loss', 'Samples/s', 'Left'], rows, 'Nothing is running.');
}

export async function clusterPage(page, api) {
  const totals = card(page, 'totals', '', {wide: true});
  const active = card(page, 'active', 'Running', {wide: true});
  const queue = card(page, 'queue', 'Queue', {wide: true, scroll: true});
  const workers = card(page, 'workers', 'Workers', {wide: true, scroll: true});
  const finished = card(page, 'finished', 'Finished', {scroll: true});
  const events = card(page, 'events', 'Timeline', {scroll: true});

  for await (const status of api.watch('v1/watch')) {
    const count = (...states) => status.workers.filter(({state}) => states.includes(state)).length;
    const waits = (job) => ['queued', 'waiting', 'paused'].includes(job.state);
    const running = status.jobs.filter((job) => !waits(job) && !isFinal(job));
    const waiting = status.jobs.filter(waits);
    show(totals, figures({
      'Busy workers': count('busy'),
      'Idle': count('idle'),
      'Out of service': count('lost', 'drained', 'quarantined'),
      'Running jobs': running.length,
      'In the queue': waiting.length,
    }), compareButton());
    show(active, activeTable(running));
    show(queue, table([...JOB_TITLES, 'Waiting for'],
        waiting.map((job) => [...jobCells(job), job.waiting_for]), 'The queue is empty.'));
    show(workers, workerTable(status.workers));
    show(finished, table([...JOB_TITLES, 'Ended'],
        status.jobs.filter(isFinal).reverse().map((job) => [...jobCells(job), clock(job.end_time)]), 'None yet.'));
    show(events, timeline((await api.get('v1/events?newest_first=true')).events, true));
  }
}
