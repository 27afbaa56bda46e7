//! The report for a terminal.

use polyrail_topology::{BusId, GpuLinkKind, Topology};

use super::outline::{LEGEND, Outline, Row, cell, rate};
use crate::output::Table;

pub fn report(topology: &Topology, all: bool) -> String {
    let outline = Outline::of(topology);
    let parts = [
        Some(outline.summary()),
        tree(&outline),
        gpu_links(&outline),
        matrix(&outline, all),
        shares(&outline),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

fn tree(outline: &Outline) -> Option<String> {
    let mut lines = Vec::new();
    for section in outline.sections() {
        lines.push(section.title);
        for tree in section.trees {
            lines.push(format!("  {}", tree.title));
            for (index, row) in tree.rows.iter().enumerate() {
                let branches = branches(row.depth, &tree.rows[index + 1..]);
                lines.push(format!("  {branches}{} ({})", row.text, row.link));
            }
        }
    }
    (!lines.is_empty()).then(|| lines.join("\n"))
}

/// The lines to the left of a row, which depend on the rows that follow it.
fn branches(depth: usize, following: &[Row]) -> String {
    let continues = |level| {
        following
            .iter()
            .find(|row| row.depth <= level)
            .is_some_and(|row| row.depth == level)
    };
    let piece = |level| match (level == depth, continues(level)) {
        (true, true) => "├─ ",
        (true, false) => "└─ ",
        (false, true) => "│  ",
        (false, false) => "   ",
    };
    (0..=depth).map(piece).collect()
}

/// One line for the links of a GPU that are alike.
fn gpu_links(outline: &Outline) -> Option<String> {
    let links: Vec<_> = outline.topology.gpu_links().collect();
    let mut table = Table::new(["GPU", "LINK", "EACH", "TO"]);
    for alike in links.chunk_by(|a, b| (a.gpu, a.kind, a.bandwidth) == (b.gpu, b.kind, b.bandwidth))
    {
        let name = |id: BusId| match outline.label(id) {
            "" => id.to_string(),
            label => label.to_owned(),
        };
        let peers: Vec<_> = alike
            .iter()
            .map(|link| link.peer.map_or("switches".to_owned(), name))
            .collect();
        let kind = if alike[0].kind == GpuLinkKind::Xgmi {
            "XGMI"
        } else {
            "NVLink"
        };
        table.row([
            name(alike[0].gpu),
            kind.to_owned(),
            rate(alike[0].bandwidth),
            peers.join(" "),
        ]);
    }
    (!links.is_empty()).then(|| table.to_string())
}

fn matrix(outline: &Outline, all: bool) -> Option<String> {
    let devices = outline.matrix_devices(all);
    let labels = devices.iter().map(|device| outline.label(device.bus_id));
    let mut table = Table::new([""].into_iter().chain(labels).chain(["NUMA", "CPUS"]));
    for a in devices {
        let classes = devices.iter().map(|b| match a.bus_id == b.bus_id {
            true => "X",
            false => cell(outline.class(a.bus_id, b.bus_id)),
        });
        let node = outline
            .topology
            .numa_nodes()
            .find(|node| Some(node.id) == a.numa_node);
        let id = a.numa_node.map_or("?".to_owned(), |id| id.to_string());
        let cpus = node.map_or("?".to_owned(), |node| node.cpus.to_string());
        table.row(
            [outline.label(a.bus_id)]
                .into_iter()
                .chain(classes)
                .chain([&*id, &*cpus]),
        );
    }
    let legend = LEGEND.map(|(class, meaning)| format!("{}: {meaning}", cell(class)));
    (!devices.is_empty()).then(|| {
        format!(
            "{table}\n\n{}\n{}",
            legend[..4].join("; "),
            legend[4..].join("; ")
        )
    })
}

fn shares(outline: &Outline) -> Option<String> {
    let mut table = Table::new(["GPU", "BUS ID", "PATH", "NICS"]);
    for (&gpu, nics) in &outline.shares {
        let describe = |&nic: &BusId| {
            let name = outline
                .topology
                .device(nic)
                .and_then(|device| device.names.first().cloned());
            format!(
                "{} {}",
                outline.label(nic),
                name.unwrap_or_else(|| nic.to_string())
            )
        };
        let class = outline.class(gpu, *nics.first()?);
        let nics: Vec<String> = nics.iter().map(describe).collect();
        table.row([
            outline.label(gpu),
            &gpu.to_string(),
            class.name(),
            &nics.join(", "),
        ]);
    }
    (!outline.shares.is_empty()).then(|| table.to_string())
}
