"use strict";
// Members' text reaches the page only through `element`, as text nodes.

const REFRESH_MS = 2000;
const PAGE = 50; // groups, or members of a group, that are shown before "Show more"
const OPEN_GROUPS = 5;
const TONES = {
  running: "good", working: "good", "in call": "call", forming: "warn", joining: "warn",
  "on device": "warn", rejoining: "warn", ended: "bad",
};

const byId = (id) => document.getElementById(id);
const opened = new Map(); // what the reader has opened or closed, by key
const shown = new Map(); // how much of each list the reader has asked for, by key
let groups = [];
let timer;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter((child) => child !== null && child !== undefined));
  return node;
}

function duration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const tone = (member) => (member.holds_up ? "bad" : TONES[member.state] ?? "dim");

function foldable(key, className, open, heading, body) {
  const summary = element("summary", "", ...heading);
  const details = element("details", className, summary);
  details.open = opened.get(key) ?? open;
  if (details.open) details.append(...body().filter(Boolean));
  summary.onclick = (event) => {
    event.preventDefault();
    opened.set(key, !details.open);
    render();
  };
  return details;
}

// Gives the part of `items` to show, and a button for the rest.
function paged(key, items) {
  const limit = shown.get(key) ?? PAGE;
  if (items.length <= limit) return [items, null];
  const button = element("button", "", `Show more (${items.length - limit} hidden)`);
  button.onclick = () => {
    shown.set(key, limit * 4);
    render();
  };
  return [items.slice(0, limit), element("p", "", button)];
}

function memberRow(member) {
  const devices = Object.entries(member.devices).map(([kind, ids]) => `${kind} ${ids.join(",")}`);
  const use = Object.values(member.gpus).map((share) => `${Math.round(share * 100)}%`);
  const inCall = ["in call", "on device"].includes(member.state);
  const cell = (content, className = "") => element("td", className, content);
  return element("tr", "member",
    cell(member.rank), cell(member.host), cell(member.pid), cell(member.role),
    cell(devices.join("; ")), cell(use.join(" ")),
    cell(member.holds_up ? `${member.state}, holding others up` : member.state, tone(member)),
    cell(member.call ? `${inCall ? "" : "after "}${member.call} ${member.signature}` : ""),
    cell(member.seconds ? duration(member.seconds) : ""),
    cell(member.state === "left" ? "" : `${duration(member.silent)} ago`, "dim"));
}

function memberTable(group, members) {
  if (!members.length) return [];
  const urgentFirst = members.length > PAGE ? members.toSorted((a, b) => b.holds_up - a.holds_up) : members;
  const [rows, more] = paged(`members ${group.name}`, urgentFirst);
  const titles = ["Rank", "Host", "Pid", "Role", "Devices", "GPU use", "State", "Call", "For", "Heard"];
  const head = element("tr", "", ...titles.map((title) => element("th", "", title)));
  return [element("div", "scroll", element("table", "", head, ...rows.map(memberRow))), more];
}

function memberMap(members) {
  return element("div", "map", ...members.map((member) => {
    const square = element("i", tone(member));
    square.title = `rank ${member.rank ?? "none"}, ${member.host}: ${member.state}`;
    return square;
  }));
}

function pastGeneration(group, past) {
  const heading = [
    element("span", "", `Generation ${past.generation}`),
    element("span", ["closed", "resize"].includes(past.reason) ? "dim" : "bad", past.reason),
    element("span", "", past.message),
    element("span", "dim", `${duration(past.ago)} ago`),
  ];
  const facts = `${count(past.size, "member")}, ${duration(past.seconds)}, epoch ${past.epoch}`;
  return foldable(JSON.stringify([group.name, past.job, past.generation]), "past", false, heading, () => [
    element("div", "dim", past.job === null ? facts : `${facts}, job ${past.job}`),
    past.detail && element("pre", "", past.detail),
  ]);
}

function groupCard({ group, members }, index) {
  const ranked = group.members.filter((member) => member.rank !== null).length;
  const facts = [
    group.generation !== null && `generation ${group.generation}, epoch ${group.epoch}, ${count(ranked, "member")}`,
    group.members.length > ranked && `${group.members.length - ranked} waiting`,
    group.job !== null && `job ${group.job}`,
  ];
  const heading = [
    element("span", "name", group.name),
    element("span", TONES[group.state] ?? "dim", group.state),
    element("span", "dim", facts.filter(Boolean).join(" · ")),
  ];
  const notice = (className, text) => element("p", `notice ${className}`, text);
  return foldable(`group ${group.name}`, "group", index < OPEN_GROUPS, heading, () => [
    group.why && notice("warn", `Not formed: ${group.why}`),
    ...group.waits.slice(0, 5).map((wait) => notice(wait.missing.length ? "warn" : "dim", wait.message)),
    group.members.length > PAGE && memberMap(group.members),
    ...memberTable(group, members),
    group.history.length && element("h3", "", "Recent generations"),
    ...group.history.toReversed().map((past) => pastGeneration(group, past)),
  ]);
}

function render() {
  const text = byId("filter").value.trim().toLowerCase();
  const has = (name) => name?.toLowerCase().includes(text);
  const fits = (member) => has(member.host) || has(member.role) || String(member.rank) === text;
  const matches = groups
    .map((group) => ({ group, members: has(group.name) ? group.members : group.members.filter(fits) }))
    .filter(({ group, members }) => members.length || has(group.name));
  const [cards, more] = paged("groups", matches);
  byId("groups").replaceChildren(...cards.map(groupCard), more ?? "");
}

function say(className, text) {
  Object.assign(byId("summary"), { className, textContent: text });
}

async function refresh() {
  clearTimeout(timer);
  const token = sessionStorage.getItem("token");
  try {
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const response = await fetch("v1/status", { headers, signal: AbortSignal.timeout(10000) });
    byId("login").hidden = response.status !== 401;
    if (response.status === 401) return say("bad", token ? "That token is wrong." : "");
    groups = (await response.json()).groups;
    const members = groups.reduce((sum, group) => sum + group.members.length, 0);
    say("dim", `${count(groups.length, "group")}, ${count(members, "member")}`);
    if (getSelection().type !== "Range") render(); // let the reader copy a traceback
  } catch {
    say("bad", "The coordinator does not answer. This is what it last said.");
  }
  timer = setTimeout(refresh, REFRESH_MS);
}

byId("filter").oninput = render;
byId("login").onsubmit = (event) => {
  event.preventDefault();
  // A header can carry only ASCII, as can a token, so anything else is simply a wrong one.
  sessionStorage.setItem("token", byId("token").value.trim().replace(/[^ -~]/g, "?"));
  refresh();
};
refresh();
