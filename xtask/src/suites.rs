//! The list of test suites.
//!
//! A test that needs more than Rust and a C compiler is marked `#[ignore = "why"]`, so that a
//! plain `cargo test` passes anywhere, and is run by a suite here that states the need:
//!
//! ```text
//! Suite::new("rdma", &[Ignored("plugins/ib", "vm::")]).needs(&[Need::Root]).long(),
//! ```
#![allow(dead_code)]

use anyhow::Result;

use crate::installed;
use crate::needs::Need;
use crate::workspace::Workspace;
use Step::{Call, Doctests, Rest, Tests};

/// One thing that a suite runs. Crates are named by their folder in the repository.
pub enum Step {
    /// The tests of this crate, but for the ignored ones.
    Tests(&'static str),
    /// The ignored tests of this crate whose names contain the filter. There must be some.
    Ignored(&'static str, &'static str),
    /// The tests of every crate that no `Tests` step names and that builds anywhere.
    Rest,
    /// The examples in the documentation.
    Doctests,
    /// A program and its arguments, run at the top of the repository.
    Command(&'static [&'static str]),
    /// A check written in this crate.
    Call(fn(&Workspace) -> Result<()>),
}

pub struct Suite {
    pub name: &'static str,
    pub steps: &'static [Step],
    /// The needs of the parts that it builds are added to these.
    pub needs: &'static [Need],
    /// Further folders whose crates it uses. The command, shm and tcp are always built.
    pub builds: &'static [&'static str],
    /// Runs only when named, or with `--long`.
    pub long: bool,
    /// `--strict` tolerates a skip.
    pub may_skip: bool,
}

impl Suite {
    const fn new(name: &'static str, steps: &'static [Step]) -> Self {
        Self {
            name,
            steps,
            needs: &[],
            builds: &[],
            long: false,
            may_skip: false,
        }
    }

    const fn needs(self, needs: &'static [Need]) -> Self {
        Self { needs, ..self }
    }

    const fn builds(self, builds: &'static [&'static str]) -> Self {
        Self { builds, ..self }
    }

    const fn long(self) -> Self {
        Self { long: true, ..self }
    }

    const fn may_skip(self) -> Self {
        Self {
            may_skip: true,
            ..self
        }
    }
}

#[rustfmt::skip]
pub const SUITES: &[Suite] = &[
    Suite::new("unit", &[Rest]),
    Suite::new("doc", &[Doctests]),
    Suite::new("cli", &[Tests("cli")]),
    Suite::new("plugin-files", &[Step::Ignored("cli", "manual::"), Step::Ignored("cli", "exports::")]).builds(&["plugins", "compat"]),
    Suite::new("topologies", &[Step::Ignored("host/topology", "real_machines::")]).needs(&[Need::Shared("topologies"), Need::Program("bzip2", "bzip2")]),
    Suite::new("topology-vm", &[Step::Ignored("host/topology", "vm::")])
        .needs(&[Need::Program("lstopo-no-graphics", "hwloc-nox"), Need::Debian("qemu-system-x86"), Need::Debian("busybox-static"), Need::Debian("cpio"), Need::Debian("kmod"), Need::Debian("xz-utils"), Need::Debian("iproute2"), Need::Debian("ibverbs-providers")]).long(),
    Suite::new("ib", &[Tests("plugins/ib")]),
    Suite::new("rdma", &[Step::Ignored("plugins/ib", "vm::")])
        .needs(&[Need::Debian("qemu-system-x86"), Need::Debian("busybox-static"), Need::Debian("cpio"), Need::Debian("kmod"), Need::Debian("xz-utils"), Need::Debian("iproute2"), Need::Debian("ibverbs-providers")]).long(),
    Suite::new("tcp-links", &[Step::Ignored("plugins/tcp", "namespaces::")]).needs(&[Need::Root, Need::Debian("iproute2")]),
    Suite::new("cuda", &[Tests("tests/gpu")]),
    Suite::new("rocm", &[Step::Ignored("tests/gpu", "rocm::")]).builds(&["plugins/rocm"]),
    Suite::new("shm-loom", &[Tests("plugins/shm/model")]),
    Suite::new("shm-isolation", &[Step::Ignored("plugins/shm", "isolation::")]).needs(&[Need::Root]),
    Suite::new("licences", &[Call(crate::licences::check)]),
    Suite::new("bench", &[Call(crate::bench::check)]).needs(&[Need::Debian("libucx-dev")]).long(),
    Suite::new("moved-prefix", &[Call(installed::moved_prefix)]).long(),
    Suite::new("build-files", &[Call(installed::build_files)]).needs(&[Need::Program("cmake", "cmake"), Need::Program("pkg-config", "pkg-config"), Need::Program("make", "make")]).long(),
    Suite::new("cargo-install", &[Call(installed::cargo_install)]).long(),
    Suite::new("crates", &[Call(installed::crates)]).long(),
    Suite::new("debs", &[Step::Command(&["cargo", "xtask", "package"]), Step::Command(&["packaging/check-debs", "target/packages"])])
        .needs(&[Need::Root, Need::Debian("dpkg-dev"), Need::Debian("iproute2"), Need::Debian("lintian"), Need::Debian("mmdebstrap")]).long(),
    Suite::new("rpms", &[Step::Command(&["cargo", "xtask", "package", "--rpm", "--profile=dev"]), Step::Command(&["packaging/check-rpms", "target/packages"])])
        .needs(&[Need::Program("rpmbuild", "rpm"), Need::Program("cpio", "cpio")]).long(),
];
