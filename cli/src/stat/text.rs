//! A snapshot as tables.

use std::time::Duration;

use polyrail::stat::{Snapshot, Traffic, WorkerStat};

use super::hex;
use crate::output::Table;

/// The sample before, and how long ago it was taken.
type Earlier = (Snapshot, Duration);

fn bytes(amount: u64) -> String {
    let power = amount.max(1).ilog2() / 10;
    let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
    let decimals = usize::from(power > 0);
    format!(
        "{:.decimals$} {unit}",
        amount as f64 / (1u64 << (10 * power)) as f64
    )
}

fn ago(time: Duration) -> String {
    format!("{:.1} s ago", time.as_secs_f64())
}

/// The bytes out and in, whoever moved them.
fn out_and_in(traffic: &Traffic) -> [u64; 2] {
    [
        traffic.sent_bytes.saturating_add(traffic.put_bytes),
        traffic.received_bytes.saturating_add(traffic.get_bytes),
    ]
}

pub fn describe(pid: u32, snapshot: &Snapshot, earlier: Option<&Earlier>) -> String {
    let mut parts = Vec::new();
    for context in &snapshot.contexts {
        let (version, memory) = (context.version.escape_debug(), context.memory);
        parts.push(format!(
            "Process {pid}, Polyrail {version}: {} regions of {} open to peers",
            memory.regions,
            bytes(memory.region_bytes)
        ));
        let mut table = Table::new(["MODULE", "STATE", "FILE", "REASON"]);
        for it in &context.modules {
            table.row([
                &it.name,
                &it.state,
                it.path.as_deref().unwrap_or("-"),
                &it.reason,
            ]);
        }
        parts.push(table.to_string());
        for worker in &context.workers {
            parts.extend([summary(worker), interfaces(worker, earlier).to_string()]);
            parts.extend(counters(worker).map(|table| table.to_string()));
            parts.extend((!worker.peers.is_empty()).then(|| peers(worker).to_string()));
            parts.extend((!worker.failures.is_empty()).then(|| failures(worker).to_string()));
        }
    }
    parts.join("\n\n")
}

fn summary(worker: &WorkerStat) -> String {
    let load = worker.load;
    format!(
        "Worker {}: {} {}\n\
         \x20 queues   {} posted receives, {} unexpected messages, {} pending operations\n\
         \x20 memory   {} unexpected, {} pooled, {} put and got directly\n\
         \x20 trouble  {} failed peers, {} unhandled messages, {} strangers dropped, {} waiting",
        hex(worker.id),
        if worker.asleep {
            "went to sleep"
        } else {
            "last progress"
        },
        ago(worker.since_progress),
        load.posted_receives,
        load.unexpected_messages,
        load.pending_operations,
        bytes(load.unexpected_bytes),
        bytes(load.pool_bytes),
        bytes(load.direct_bytes),
        load.failed_peers,
        load.unhandled_messages,
        load.strangers_dropped,
        load.strangers,
    )
}

fn interfaces(worker: &WorkerStat, earlier: Option<&Earlier>) -> Table {
    let before = earlier.and_then(|(snapshot, elapsed)| {
        let same = snapshot.workers().find(|other| other.id == worker.id)?;
        Some((&same.interfaces, elapsed.as_secs_f64()))
    });
    let headings = [
        "INTERFACE",
        "FRAMES OUT",
        "FRAMES IN",
        "OUT",
        "IN",
        "OUT/S",
        "IN/S",
    ];
    let mut table = Table::new(&headings[..if before.is_some() { 7 } else { 5 }]);
    for (index, it) in worker.interfaces.iter().enumerate() {
        let (frames, totals) = (
            [it.traffic.sent_frames, it.traffic.received_frames],
            out_and_in(&it.traffic),
        );
        let mut cells = vec![format!("{}/{}", it.transport, it.device)];
        cells.extend(frames.map(|count| count.to_string()));
        cells.extend(totals.map(bytes));
        if let Some((before, seconds)) = before
            && let Some(before) = before.get(index)
        {
            let rate =
                |(now, then): (u64, u64)| bytes((now.saturating_sub(then) as f64 / seconds) as u64);
            cells.extend(
                totals
                    .into_iter()
                    .zip(out_and_in(&before.traffic))
                    .map(rate),
            );
        }
        table.row(cells);
    }
    table
}

fn peers(worker: &WorkerStat) -> Table {
    let mut table = Table::new([
        "PEER",
        "STATE",
        "ENDPOINTS",
        "QUEUED",
        "LANE",
        "ROLE",
        "OUT",
        "IN",
    ]);
    for peer in &worker.peers {
        let mut own = [
            hex(peer.id),
            peer.state.to_owned(),
            peer.load.endpoints.to_string(),
            peer.load.queued_operations.to_string(),
        ];
        for lane in &peer.lanes {
            let mut name = format!("{}/{}", lane.transport, lane.device);
            if let Some(remote) = lane
                .remote_device
                .as_ref()
                .filter(|remote| **remote != lane.device)
            {
                name += &format!(" to {remote}");
            }
            if lane.encrypted {
                name += " (encrypted)";
            }
            let cells = std::mem::take(&mut own)
                .into_iter()
                .chain([name, lane.role.to_owned()]);
            table.row(cells.chain(out_and_in(&lane.traffic).map(bytes)));
        }
        if peer.lanes.is_empty() {
            table.row(own);
        }
    }
    table
}

fn counters(worker: &WorkerStat) -> Option<Table> {
    let mut table = None;
    for interface in &worker.interfaces {
        let name = format!("{}/{}", interface.transport, interface.device);
        for it in &interface.counters {
            let table = table
                .get_or_insert_with(|| Table::new(["INTERFACE", "COUNTER", "VALUE", "MEANING"]));
            table.row([&name, &it.name, &it.value.to_string(), &it.help]);
        }
    }
    table
}

fn failures(worker: &WorkerStat) -> Table {
    let mut table = Table::new(["FAILED PEER", "WHEN", "ENDPOINTS", "CAUSE"]);
    for it in &worker.failures {
        table.row([
            &hex(it.peer),
            &ago(it.age),
            &it.endpoints.to_string(),
            &it.cause,
        ]);
    }
    table
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_take_the_largest_unit_that_they_fill() {
        let shown = [0, 1023, 1536, u64::MAX].map(super::bytes);
        assert_eq!(shown, ["0 B", "1023 B", "1.5 KiB", "16.0 EiB"]);
    }
}
