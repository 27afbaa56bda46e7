//! The ofi module beside libfabric itself, on the providers that need no hardware.

use std::path::Path;

use anyhow::Result;

use super::figures::Unit::{self, Time};
use super::figures::{goal, markdown};
use super::kit::{Kit, Transport, find_or_fetch, folder_with, libucp_folder};
use super::mpi::{MPICH, ROWS};
use super::pair::{Contender, Job, take_turns};

const PROVIDERS: [&str; 2] = ["tcp", "shm"];

type Row = (&'static str, &'static str, usize, Unit);

pub fn tables(kit: &Kit) -> Result<String> {
    let mpich = || {
        find_or_fetch(
            &kit.folder,
            kit.args.mpich.as_deref(),
            MPICH.name,
            MPICH.conda,
        )
    };
    let mut tables = String::new();
    if !chosen(kit, "bare").is_empty() {
        let prefix = kit.args.libfabric.clone().map_or_else(mpich, Ok)?;
        tables += &beside_bare(kit, &prefix)?;
    }
    if !chosen(kit, "mpich").is_empty() {
        tables += &beside_mpich(kit, &mpich()?)?;
    }
    Ok(tables)
}

fn name(table: &str, provider: &str, row: &Row) -> String {
    format!("{table} {provider} {}", row.0)
}

fn chosen(kit: &Kit, table: &str) -> Vec<(&'static str, Vec<&'static Row>)> {
    let rows = PROVIDERS.map(|provider| {
        let is_wanted = |row: &&Row| kit.args.wants_row(&name(table, provider, row));
        (provider, Vec::from_iter(ROWS.iter().filter(is_wanted)))
    });
    Vec::from_iter(rows.into_iter().filter(|it| !it.1.is_empty()))
}

fn on_ofi(contender: Contender, kit: &Kit, provider: &str) -> Contender {
    let contender = contender.with((provider == "shm").then_some("UCX_NET_DEVICES=shm"));
    let provider = format!("POLYRAIL_OFI_PROVIDER={provider}");
    (contender.with(["POLYRAIL_TRANSPORTS=ofi", &provider]))
        .with(&kit.args.set)
        .on_libucp_under(&kit.polyrail)
}

fn beside_bare(kit: &Kit, prefix: &Path) -> Result<String> {
    let libraries = folder_with("libfabric.so.1", prefix)?;
    kit.compile("bare_ofi", "bare_ofi", |cc| {
        cc.arg("-isystem").arg(prefix.join("include"));
        cc.arg(libraries.join("libfabric.so.1"));
        cc.arg("-Wl,--allow-shlib-undefined")
    })?;
    let (libucp, libraries) = (libucp_folder(&kit.polyrail), libraries.display());
    let path = format!("LD_LIBRARY_PATH={}:{libraries}", libucp.display());
    let contenders = |provider: &str| {
        let words = |program, last: &str| [kit.pinned(program), vec![last.into()]].concat();
        let bare = Contender::new("libfabric", words("bare_ofi", provider), Transport::Shm);
        let ours = Contender::new("Polyrail", words("ucp", "2"), Transport::Shm);
        [bare, on_ofi(ours, kit, provider).with(["BENCH_CLOSE=1"])].map(|it| it.with([&path]))
    };
    let least = |unit| {
        if matches!(unit, Time) {
            1.0 / 1.15
        } else {
            0.9
        }
    };
    table(
        kit,
        "bare",
        "The ofi module, beside a bare libfabric program",
        contenders,
        least,
    )
}

fn beside_mpich(kit: &Kit, prefix: &Path) -> Result<String> {
    let launch = MPICH.build(kit, prefix)?;
    let run = [kit.polyrail.join("bin/polyrail"), "run".into(), "--".into()];
    let contenders = |provider: &str| {
        let direct = Contender::new("libfabric", launch.clone(), Transport::Shm);
        let direct = direct.with(MPICH.through_rival.split(' '));
        let ours = Contender::new("Polyrail", [&run[..], &launch].concat(), Transport::Shm);
        let ours = on_ofi(ours.with(MPICH.through_ucp.split(' ')), kit, provider);
        [direct.with([format!("FI_PROVIDER={provider}")]), ours]
    };
    let least = |unit| if matches!(unit, Time) { 1.0 / 1.2 } else { 0.8 };
    table(
        kit,
        "mpich",
        "MPICH on the ofi module, beside MPICH on libfabric",
        contenders,
        least,
    )
}

/// `least` is the goal for Polyrail's speed over libfabric's.
fn table(
    kit: &Kit,
    table: &str,
    title: &str,
    contenders: impl Fn(&str) -> [Contender; 2],
    least: impl Fn(Unit) -> f64,
) -> Result<String> {
    let (args, mut lines) = (kit.args, Vec::new());
    for (provider, rows) in chosen(kit, table) {
        let jobs = Vec::from_iter(rows.iter().map(|row| Job::Run(row.1, row.2, false)));
        let samples = take_turns(&contenders(provider), &jobs, args.rounds, args.seconds)?;
        for (row, [theirs, ours]) in rows.into_iter().zip(samples) {
            let (unit, ratio) = (row.3, theirs.over(&ours));
            let least = least(unit);
            let goal = goal(format!("{least:.2}"), ratio.median() >= least);
            lines.push(vec![
                name(table, provider, row),
                unit.show(&theirs),
                unit.show(&ours),
                ratio.spread(),
                goal,
            ]);
        }
    }
    Ok(markdown(
        title,
        &["libfabric", "Polyrail", "Over libfabric", "Goal"],
        &lines,
    ))
}
