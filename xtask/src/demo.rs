//! `cargo xtask demo`: a tour of an installed Polyrail that needs no root and no other package.

use std::process::Command;

use anyhow::Result;

use crate::install::Build;
use crate::process::Checked;
use crate::workspace::Workspace;

const SHM: &str = "POLYRAIL_TRANSPORTS=shm";
const TCP: &str = "POLYRAIL_TRANSPORTS=tcp UCX_NET_DEVICES=lo";

#[rustfmt::skip]
const STEPS: &[(&str, &str, &str)] = &[
    ("The transports are plugins, loaded as dylibs", "", "modules"),
    ("What they offer on this machine", "", "info"),
    ("The lanes to another local process, and why the other candidates lost", "", "lanes"),
    ("Two processes move data through shared memory, checking every byte", SHM, "perf --local -t tag_bw -s 16..1M --step 256 -n 2000 --verify"),
    ("The same over TCP", TCP, "perf --local -t tag_bw -s 16..1M --step 256 -n 2000 --verify"),
    ("Latency through shared memory", SHM, "perf --local -t tag_lat -n 200000"),
];

pub fn run(workspace: &Workspace) -> Result<()> {
    let built = Build::of(&["core", "shm", "tcp"], "release").run(workspace, "lib".as_ref())?;
    let polyrail = (built.install_in_target(workspace, "demo")?).join("bin/polyrail");
    for (title, variables, arguments) in STEPS {
        let shown = format!("{variables} polyrail {arguments}");
        println!("\n# {title}\n$ {}", shown.trim_start());
        let variables = variables.split(' ').filter_map(|set| set.split_once('='));
        Command::new(&polyrail)
            .envs(variables)
            .args(arguments.split(' '))
            .run()?;
    }
    println!("\nTo go on: {} --help", polyrail.display());
    Ok(())
}
