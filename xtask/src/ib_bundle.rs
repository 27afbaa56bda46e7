//! `cargo xtask ib-bundle`: a folder that checks RDMA between two machines with no Rust and no
//! network besides their own.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::bench::find_or_fetch;
use crate::gpu_bundle::{copy, files, strip};
use crate::install::{Build, Built};
use crate::process::Checked;
use crate::workspace::{Workspace, root};

/// What `ucx_perftest` needs for InfiniBand and RoCE.
const UCX_FILES: &[&str] = &[
    "bin/ucx_perftest",
    "etc/ucx/ucx.conf",
    "lib/libucm.so.0",
    "lib/libucp.so.0",
    "lib/libucs.so.0",
    "lib/libuct.so.0",
    "lib/ucx/libuct_ib.so.0",
    "lib/ucx/libuct_ib_mlx5.so.0",
    "lib/libgcc_s.so.1",
    "lib/libgomp.so.1",
];
/// UCX needs a newer rdma-core than most machines have. Polyrail uses the machine's own.
const RDMA_CORE: &[&str] = &[
    "libibverbs.so.1",
    "libmlx5.so.1",
    "libnl-3.so.200",
    "libnl-route-3.so.200",
];
const PROVIDERS: &[&str] = &[
    "bnxt_re", "erdma", "hns", "irdma", "mlx4", "mlx5", "qedr", "rxe",
];

pub fn run(workspace: &Workspace) -> Result<()> {
    let bundle = make(workspace)?;
    println!(
        "Copy {} to two machines. Start its `run` on the first, and `run FIRST` on the second.",
        bundle.display()
    );
    Ok(())
}

/// Runs both sides in the guest, on one device, since UCX cannot get from one of its two to the other.
pub fn check(workspace: &Workspace) -> Result<()> {
    // UCX's own longer puts and gets do not end there. One side's conformance run stands for both.
    let script = r#"export SLOWDOWN=30 LONGEST=65536 TESTS="tag_bw ucp_get" UCX_NET_DEVICES=rxe0:1
        STEPS="speed counts" REPORT=/tmp/first "$0/run" >/dev/null &
        REPORT=/tmp/second "$0/run" 192.0.2.1; second=$?
        wait $!; first=$?
        cat /tmp/first
        exit $((first | second))"#;
    let mut guest = Command::new(root().join("tests/rdma-vm"));
    guest.envs([("RDMA_VM_TIMEOUT", "7200"), ("RDMA_VM_STEADY", "1")]);
    guest.args(["sh", "-c", script]).arg(make(workspace)?).run()
}

/// Makes the release build of what the bundle holds, which the guest's long tests use too.
pub fn build(workspace: &Workspace) -> Result<Built> {
    let parts = ["core", "shm", "tcp", "ucx", "ib"];
    Build::of(&parts, "release").run(workspace, "lib".as_ref())
}

fn make(workspace: &Workspace) -> Result<PathBuf> {
    let ucx = find_or_fetch(&workspace.target_directory, None, "ucx", "ucx=1.22")?;
    let bundle = build(workspace)?.install_in_target(workspace, "ib-bundle")?;

    let own = root().join("plugins/ib/bundle");
    copy(&own.join("run"), &bundle.join("run"))?;
    Command::new("cc")
        .args(["-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-o"])
        .args([bundle.join("count.so"), own.join("count.c")])
        .run()?;
    for file in UCX_FILES {
        copy(&ucx.join(file), &bundle.join("ucx").join(file))?;
    }
    let (from, to) = (ucx.join("lib"), bundle.join("ucx/rdma"));
    for file in RDMA_CORE {
        copy(&from.join(file), &to.join(file))?;
    }
    for entry in fs::read_dir(from.join("libibverbs"))? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if PROVIDERS
            .iter()
            .any(|it| name.starts_with(&format!("lib{it}-")))
        {
            let file = PathBuf::from("libibverbs").join(name);
            copy(&from.join(&file), &to.join(&file))?;
        }
    }
    strip(files(&bundle)?)?;
    Ok(bundle)
}
