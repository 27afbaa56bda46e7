//! Guards the cost of common operations by counting their instructions, which load does not change.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::install::Build;
use crate::process::Checked;
use crate::workspace::{Workspace, root};

/// The most instructions for both ends of a row of `xtask/bench/operations.c` at a size, on x86-64.
/// Each is about an eighth above its count, which leaves room for another compiler.
const BUDGETS: &[(&str, usize, u64)] = &[
    ("tag-posted", 8, 760),
    ("tag-thread-safe", 8, 870),
    ("tag-unexpected", 8, 800),
    ("tag-probe", 8, 870),
    ("tag-sync", 8, 1540),
    ("tag-iov", 8, 960),
    ("tag-callbacks", 8, 800),
    ("am", 8, 740),
    ("am-header", 8, 790),
    ("am-reply", 8, 830),
    ("stream", 8, 1000),
    ("put-flush", 8, 2010),
    ("get", 8, 1430),
    ("swap32", 8, 1590),
    ("fetch-add64", 8, 1580),
    ("tag-posted", 64, 840),
    ("am", 64, 820),
    ("get", 64, 1530),
    ("tag-posted", 1024, 1570),
    ("am", 1024, 1680),
];
/// The operations of one run, of which the program's warm-up is the first part.
const WARM_UP: u64 = 2000;
const OPERATIONS: u64 = 20_000;
/// The loop is counted, but not what a worker does by the clock, since Valgrind slows everything.
const TOGGLED: [&str; 3] = ["repeat_*", "*::look_at_clock", "*::sweep"];

pub fn check(workspace: &Workspace) -> Result<()> {
    let built = Build::of(&["shm", "ucx"], "release").run(workspace, "lib".as_ref())?;
    let prefix = built.install_in_target(workspace, "instructions")?;
    let libraries = prefix.join("lib/polyrail/ucx");
    Command::new("cc")
        .args(["-O3", "-o"])
        .arg(prefix.join("operations"))
        .arg("-I")
        .arg(root().join("compat/dev/include"))
        .arg(root().join("xtask/bench/operations.c"))
        .arg(libraries.join("libucp.so.0"))
        .arg("-ldl")
        .run()?;
    let mut over = Vec::new();
    for &(row, size, budget) in BUDGETS {
        let count = count(&prefix, &libraries, row, size)?;
        println!("{row:16} {size:4} B {count:5} of {budget}");
        over.extend((count > budget).then(|| format!("{row} of {size} B")));
    }
    ensure!(
        over.is_empty(),
        "over their budgets of instructions: {}",
        over.join(", ")
    );
    Ok(())
}

fn count(prefix: &Path, libraries: &Path, row: &str, size: usize) -> Result<u64> {
    let profile = prefix.join(format!("callgrind.{row}.{size}"));
    Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind"])
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .args(TOGGLED.map(|function| format!("--toggle-collect={function}")))
        .arg(prefix.join("operations"))
        .args(["count", row, &(OPERATIONS - WARM_UP).to_string()])
        .arg(size.to_string())
        .env("LD_LIBRARY_PATH", libraries)
        .env("POLYRAIL_PROGRESS_BACKGROUND", "false")
        .run()?;
    let text = fs::read_to_string(&profile)?;
    let total = text.lines().find_map(|line| line.strip_prefix("totals: "));
    let count = total.context("Callgrind gave no total")?.parse::<u64>()? / OPERATIONS;
    ensure!(count > 100, "Callgrind did not find the loop of {row}");
    Ok(count)
}
