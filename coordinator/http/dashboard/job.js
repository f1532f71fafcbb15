import {chart, chartsByStep} from './charts.js';
import {badge, bar, card, clock, duration, element, faint, figures, fractionDone, isFinal, short, show, table, timeline, whole}
  from './parts.js';

const LOG_LINES = 2000;

function summary(job) {
  const {progress, plan, result} = job;
  const notes = [job.waiting_for, job.refusal, job.bottleneck && `Bottleneck: ${job.bottleneck}`, ...(plan?.warnings ?? []),
                 result?.weights_digest && `Weights ${result.weights_digest}`];
  return [
    element('h1', '', `Job ${job.id}: ${job.spec.name} `, badge(job.state)),
    figures({
      'Step': progress && whole(progress.step) + (plan?.total_steps ? ` of ${whole(plan.total_steps)}` : ''),
      'Epoch': progress?.epoch,
      'Loss': progress && short(progress.loss),
      'Samples/s': progress && (job.stall ? 'stalled' : whole(progress.samples_per_second)),
      'Time left': progress && !isFinal(job) ? duration(progress.seconds_left) : undefined,
      'Workers': job.members.length,
      'Global batch': plan?.global_batch,
      'Test accuracy': result?.test_accuracy && `${(100 * result.test_accuracy).toFixed(2)}%`,
      'Exact': job.exact ? 'yes' : 'no',
    }),
    bar({compute: fractionDone(job)}),
    ...[job.error, job.stall].filter(Boolean).map((text) => element('p', 'error', text)),
    ...notes.filter(Boolean).map((note) => element('p', 'faint', note)),
  ];
}

function rankTable(members) {
  const kinds = ['compute', 'load', 'wait'];
  const rows = members.map(({rank, worker, host, times}) => {
    const seconds = kinds.map((kind) => times?.[`${kind}_seconds`] ?? 0);
    const shares = seconds.map((part) => part / (seconds[0] + seconds[1] + seconds[2] || 1));
    return [rank, worker, host, bar(Object.fromEntries(kinds.map((kind, i) => [kind, shares[i]]))),
            ...shares.map((share) => `${Math.round(100 * share)}%`)];
  });
  return table(['Rank', 'Worker', 'Host', '', ...kinds.map((kind) => element('span', kind, kind))], rows, 'No workers.');
}

function appendLog(log, lines) {
  const follows = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
  for (const line of lines)
    log.append(element('div', '', faint(`${clock(line.time)} ${'rank' in line ? `[${line.rank}] ` : ''}`), line.text));
  while (log.childElementCount > LOG_LINES) log.firstChild.remove();
  if (follows) log.scrollTop = log.scrollHeight;
}

export async function jobPage(page, api, id) {
  const head = card(page, 'job', '', {wide: true});
  const loss = card(page, 'loss', 'Loss');
  const speed = card(page, 'speed', 'Samples a second');
  const curves = card(page, 'curves', 'By step', {wide: true});
  const ranks = card(page, 'ranks', 'Where each rank spends its time', {scroll: true});
  const history = card(page, 'events', 'Timeline', {scroll: true});
  const log = card(page, 'log', 'Log', {wide: true, scroll: true});
  log.classList.add('log');

  for await (const update of api.watch(`v1/jobs/${id}/watch`)) {
    show(head, ...summary(update.job));
    show(ranks, rankTable(update.job.members));
    appendLog(log, update.log);
    const [metrics, {events}] = await Promise.all([
      api.get(`v1/jobs/${id}/metrics?page_size=1000`), api.get(`v1/events?job_id=${id}&newest_first=true`)]);
    show(loss, chart(metrics.points, 'loss', events));
    show(speed, chart(metrics.points, 'samples_per_second', events));
    show(curves, chartsByStep([{metrics}]));
    show(history, timeline(events));
    if (isFinal(update.job)) return 'final';
  }
}

export async function comparePage(page, api, ids) {
  const curves = card(page, 'curves', `Jobs ${ids.join(', ')}`, {wide: true});
  for await (const _ of api.watch('v1/watch')) {
    const jobs = await Promise.all(ids.map(async (id) => {
      const [job, metrics] = await Promise.all([api.get(`v1/jobs/${id}`), api.get(`v1/jobs/${id}/metrics?page_size=1000`)]);
      return {name: `${id}: ${job.spec.name}`, metrics, final: isFinal(job)};
    }));
    show(curves, chartsByStep(jobs));
    if (jobs.every(({final}) => final)) return 'final';
  }
}
