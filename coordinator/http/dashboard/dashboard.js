// Signs in, follows the address, and keeps the page's stream open.
import {clusterPage} from './cluster.js';
import {comparePage, jobPage} from './job.js';
import {element} from './parts.js';

const RETRY_MILLISECONDS = 2000;
const byId = (id) => document.getElementById(id);
const main = document.querySelector('main');
let visit = new AbortController();

// Requests that end with the visit to a page.
function connect(signal, onLive) {
  async function ask(path) {
    const token = sessionStorage.getItem('token');
    const response = await fetch(path, {signal, headers: token ? {Authorization: `Bearer ${token}`} : {}});
    if (response.ok) return response;
    throw Object.assign(new Error((await response.json()).error), {status: response.status});
  }
  // EventSource cannot send a token.
  async function* watch(path) {
    const reader = (await ask(path)).body.pipeThrough(new TextDecoderStream()).getReader();
    let pending = '';
    for (let read = await reader.read(); !read.done; read = await reader.read()) {
      const events = (pending + read.value).split('\n\n');
      pending = events.pop();
      for (const event of events.filter((text) => text.startsWith('data: '))) {
        onLive();
        yield JSON.parse(event.slice('data: '.length));
      }
    }
  }
  return {watch, get: async (path) => (await ask(path)).json()};
}

function askForToken(refusal) {
  byId('refusal').textContent = sessionStorage.getItem('token') ? refusal : '';
  sessionStorage.removeItem('token');
  main.replaceChildren();
  byId('connection').textContent = '';
  byId('sign-out').hidden = true;
  byId('sign-in').hidden = false;
  byId('token').focus();
}

async function open() {
  visit.abort();
  visit = new AbortController();
  const {signal} = visit;
  const id = location.hash.match(/^#job\/([\w-]+)$/)?.[1];
  const compared = location.hash.match(/^#compare\/([\w,-]+)$/)?.[1].split(',').filter(Boolean);
  // The old page stays until the new one has something to show.
  const page = document.createDocumentFragment();
  const api = connect(signal, () => {
    if (page.firstChild) main.replaceChildren(page);
    byId('connection').textContent = 'live';
  });
  document.title = id ? `Job ${id} · ddpctl` : 'ddpctl';
  byId('sign-in').hidden = true;
  byId('sign-out').hidden = !sessionStorage.getItem('token');
  try {
    if (await (id ? jobPage(page, api, id) : compared ? comparePage(page, api, compared) : clusterPage(page, api))) {
      byId('connection').textContent = '';
      return;
    }
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401 || error.status === 403) return askForToken(error.message);
    if (error.status === 404) return main.replaceChildren(element('p', 'error', error.message));
  }
  byId('connection').textContent = 'no connection; retrying';
  setTimeout(() => signal.aborted || open(), RETRY_MILLISECONDS);
}

byId('sign-in').addEventListener('submit', (event) => {
  event.preventDefault();
  // A header cannot hold every character that can be pasted.
  sessionStorage.setItem('token', encodeURIComponent(byId('token').value.trim()));
  byId('token').value = '';
  open();
});
byId('sign-out').addEventListener('click', () => {
  sessionStorage.removeItem('token');
  open();
});
addEventListener('hashchange', open);
open();
