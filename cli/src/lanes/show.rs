//! Lanes as tables and as JSON.

use polyrail::{Lane, Lanes, Rejection};
use serde_json::{Value, json};

use crate::output::{self, Table};

fn roles(lane: &Lane) -> Vec<String> {
    lane.roles.iter().map(ToString::to_string).collect()
}

pub fn json(report: &Lanes) -> Value {
    let lanes = report.lanes.iter().map(|lane| {
        json!({
            "roles": roles(lane),
            "transport": lane.transport,
            "device": lane.device,
            "remote_device": lane.remote_device,
            "distance": lane.distance,
            "latency_ns": lane.latency_ns,
            "bytes_per_second": lane.bandwidth,
            "encrypted": lane.encrypted,
        })
    });
    let protocols = report.protocols.iter().map(|range| {
        json!({"from": range.from, "protocol": range.protocol.to_string(), "striped": range.striped})
    });
    let rejected = report.rejected.iter().map(|lost| {
        json!({
            "transport": lost.transport,
            "device": lost.device,
            "remote_device": lost.remote_device,
            "reason": lost.reason,
        })
    });
    json!({
        "connected": report.connected,
        "lanes": Vec::from_iter(lanes),
        "protocols": Vec::from_iter(protocols),
        "rejected": Vec::from_iter(rejected),
    })
}

pub fn text(report: &Lanes, all: bool) -> String {
    let mut lanes = Table::new(["LANE", "TO", "DISTANCE", "LATENCY", "BANDWIDTH", "CARRIES"]);
    for lane in &report.lanes {
        lanes.row([
            &format!("{}/{}", lane.transport, lane.device),
            lane.remote_device.as_deref().unwrap_or("-"),
            lane.distance.unwrap_or("-"),
            &format!("{:.2} µs", lane.latency_ns as f64 / 1e3),
            &format!("{:.2} GB/s", lane.bandwidth as f64 / 1e9),
            &(roles(lane).join(", ") + if lane.encrypted { " (encrypted)" } else { "" }),
        ]);
    }
    let mut parts = Vec::new();
    if !report.lanes.is_empty() {
        parts.extend([lanes.to_string(), protocols(report).to_string()]);
    }
    if !report.rejected.is_empty() {
        parts.push(losers(&report.rejected, all).to_string());
    }
    parts.join("\n\n")
}

pub fn protocols(report: &Lanes) -> Table {
    let mut table = Table::new(["SIZE", "PROTOCOL"]);
    for (index, range) in report.protocols.iter().enumerate() {
        let sizes = match report.protocols.get(index + 1) {
            Some(next) => format!("up to {}", output::size(next.from - 1)),
            None if index == 0 => "any".to_owned(),
            None => "longer".to_owned(),
        };
        let striped = if range.striped { ", striped" } else { "" };
        table.row([sizes, format!("{}{striped}", range.protocol)]);
    }
    table
}

/// A machine with 32 NICs has a thousand pairs, so each device shows only its best.
fn losers(rejected: &[Rejection], all: bool) -> Table {
    let mut table = Table::new(["NOT USED", "TO", "WHY"]);
    for (index, lost) in rejected.iter().enumerate() {
        let alike = |other: &&Rejection| {
            (&other.transport, &other.device) == (&lost.transport, &lost.device)
        };
        if !all && rejected[..index].iter().any(|other| alike(&other)) {
            continue;
        }
        let mut to = lost.remote_device.clone().unwrap_or_else(|| "-".to_owned());
        let more = rejected[index + 1..].iter().filter(alike).count();
        if more > 0 && !all {
            to += &format!(" (+{more})");
        }
        let device = lost.device.iter().map(|device| format!("/{device}"));
        table.row([
            &(lost.transport.clone() + &String::from_iter(device)),
            &to,
            &lost.reason,
        ]);
    }
    table
}
