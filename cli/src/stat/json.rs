//! A snapshot as JSON. Ids are strings, since they need all 64 bits.

use polyrail::stat::{ContextStat, Figures, PeerStat, Snapshot, WorkerStat};
use serde_json::{Value, json};

use super::hex;

fn with(figures: &impl Figures, mut object: Value) -> Value {
    for figure in figures.figures() {
        object[figure.name] = figure.value.into();
    }
    object
}

fn list<T>(items: &[T], describe: impl Fn(&T) -> Value) -> Value {
    items.iter().map(describe).collect()
}

pub fn describe(pid: u32, snapshot: &Snapshot) -> Value {
    json!({ "pid": pid, "contexts": list(&snapshot.contexts, context) })
}

fn context(context: &ContextStat) -> Value {
    let modules = list(
        &context.modules,
        |it| json!({ "name": it.name, "state": it.state, "reason": it.reason, "path": it.path }),
    );
    let workers = list(&context.workers, worker);
    let object = json!({ "version": context.version, "modules": modules, "workers": workers });
    with(&context.memory, object)
}

fn worker(worker: &WorkerStat) -> Value {
    let object = json!({
        "id": hex(worker.id),
        "asleep": worker.asleep,
        "seconds_since_progress": worker.since_progress.as_secs_f64(),
        "interfaces": list(&worker.interfaces, |it| {
            let counters = it.counters.iter().map(|it| (it.name.clone(), it.value));
            let counters = Value::from_iter(counters);
            with(&it.traffic, json!({ "transport": it.transport, "device": it.device, "encrypted": it.encrypted, "counters": counters }))
        }),
        "peers": list(&worker.peers, peer),
        "failures": list(&worker.failures, |it| json!({
            "peer": hex(it.peer),
            "seconds_ago": it.age.as_secs_f64(),
            "endpoints": it.endpoints,
            "cause": it.cause,
        })),
    });
    with(&worker.load, object)
}

fn peer(peer: &PeerStat) -> Value {
    let lanes = list(&peer.lanes, |it| {
        let object = json!({
            "transport": it.transport,
            "device": it.device,
            "remote_device": it.remote_device,
            "encrypted": it.encrypted,
            "role": it.role,
        });
        with(&it.traffic, object)
    });
    with(
        &peer.load,
        json!({ "id": hex(peer.id), "state": peer.state, "lanes": lanes }),
    )
}
