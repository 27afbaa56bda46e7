//! The list of test suites.
//!
//! A test that needs more than Rust and a C compiler is marked `#[ignore = "why"]`, so that a
//! plain `cargo test` passes anywhere, and is run by a suite here that states the need:
//!
//! ```text
//! Suite::new("rdma", &[Ignored("plugins/ib", "vm::")]).needs(&[Need::Root]).long(),
//! ```

use anyhow::Result;

use crate::needs::Need::{self, Debian, Program};
use crate::workspace::Workspace;
use crate::{installed, memory};
use Step::{Call, Command, Doctests, Ignored, Memcheck, Rest, Tests};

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
    /// The tests that `memory.rs` lists, under Valgrind.
    Memcheck,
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

/// Tests that install into a prefix of their own find libucp and its companions built.
const LIBUCP: &[&str] = &["compat"];
const OFI: &[&str] = &["plugins/ofi", "plugins/cuda", "compat", "tests/survival"];
const ROOT: Need = Need::Root;
const CONDA: Need = Need::Tool("micromamba");
const IP: Need = Debian("iproute2");
const LIBFABRIC: Need = Debian("libfabric-dev");
const MPICH: Need = Debian("libmpich-dev");
const OPEN_MPI: Need = Debian("libopenmpi-dev");
const PIP: Need = Debian("python3-pip");
const MPI4PY: Need = Debian("python3-mpi4py");
const NUMPY: Need = Debian("python3-numpy");
const UCX: Need = Debian("libucx-dev");

/// What `tests/rdma-vm` needs, and these too.
macro_rules! vm {
    ($($more:expr),*) => {
        &[
            Debian("qemu-system-x86"), Debian("busybox-static"), Debian("cpio"), Debian("kmod"),
            Debian("xz-utils"), IP, Debian("ibverbs-providers"), $($more),*
        ]
    };
}

/// What `tests/emulated` needs, with this compiler and C library.
macro_rules! emulated {
    ($compiler:expr, $library:expr) => {
        &[
            IP,
            UCX,
            CONDA,
            Debian("qemu-user"),
            Debian($compiler),
            Debian($library),
        ]
    };
}

#[rustfmt::skip]
pub const SUITES: &[Suite] = &[
    Suite::new("unit", &[Rest]),
    Suite::new("doc", &[Doctests]),
    Suite::new("cli", &[Tests("cli")]),
    Suite::new("plugin-files", &[Ignored("cli", "manual::"), Ignored("cli", "exports::"), Ignored("cli", "sites::")]).builds(&["plugins", "compat"]),
    Suite::new("topologies", &[Ignored("host/topology", "real_machines::")]).needs(&[Need::Shared("topologies"), Program("bzip2", "bzip2")]),
    Suite::new("shm-loom", &[Tests("plugins/shm/model")]),
    Suite::new("shm-isolation", &[Ignored("plugins/shm", "isolation::")]).needs(&[ROOT]),
    Suite::new("tcp-links", &[Ignored("plugins/tcp", "namespaces::")]).needs(&[ROOT, IP]),
    Suite::new("survival", &[Ignored("tests/survival", "machines::")]).needs(&[ROOT, IP, Debian("nftables")]),
    Suite::new("ucp", &[Ignored("compat", "layout::"), Ignored("compat", "programs::"), Ignored("compat", "manual::")])
        .needs(&[UCX, Debian("valgrind")]).builds(&["compat", "plugins/cuda"]),
    Suite::new("mpi", &[Ignored("compat", "jobs::")]).needs(&[ROOT, IP, MPICH, OPEN_MPI]).builds(&["compat", "plugins/tls"]),
    Suite::new("mpi4py", &[Ignored("compat", "debian_shm::")]).needs(&[ROOT, IP, MPICH, OPEN_MPI, PIP, MPI4PY, NUMPY]).builds(LIBUCP),
    Suite::new("wheels", &[Ignored("compat", "wheels::quick::")]).needs(&[ROOT, IP, PIP]).builds(LIBUCP),
    Suite::new("ib", &[Tests("plugins/ib")]),
    Suite::new("rdma", &[Ignored("plugins/ib", "vm::the_guests")]).needs(vm![MPICH]).builds(LIBUCP),
    Suite::new("cuda", &[Tests("tests/gpu")]).builds(&["plugins/cuda"]),
    Suite::new("rocm", &[Ignored("tests/gpu", "rocm::")]).builds(&["plugins/rocm"]),
    Suite::new("gni", &[Ignored("tests/gni", "commands::"), Ignored("tests/gni", "counts::")]).builds(&["plugins/gni", "compat"]),
    Suite::new("gni-header", &[Ignored("plugins/gni", "header::")]).needs(&[Need::Variable("GNI_HEADER")]).may_skip(),
    Suite::new("new-plugin", &[Call(installed::new_c_plugin)]).needs(&[Program("make", "make")]),
    Suite::new("ofi", &[Ignored("plugins/ofi", "fabric::"), Ignored("tests/ofi", "debian::"), Ignored("tests/ofi", "doubled::"), Ignored("tests/ofi", "starting::")])
        .needs(&[ROOT, IP, Debian("nftables"), MPICH, LIBFABRIC]).builds(OFI),
    Suite::new("miri", &[Call(memory::miri)]).needs(&[Need::Cargo("miri")]).may_skip(),
    Suite::new("memcheck", &[Memcheck]).needs(&[Debian("valgrind")]),
    #[cfg(target_arch = "x86_64")]
    Suite::new("instructions", &[Call(crate::instructions::check)]).needs(&[Debian("valgrind")]),
    Suite::new("licences", &[Command(&["tests/licences"])]).needs(&[CONDA]),
    Suite::new("oldest-rust", &[Command(&["tests/oldest-rust"])]).needs(&[CONDA]),

    Suite::new("rdma-jobs", &[Call(|it| crate::ib_bundle::build(it).map(drop)), Ignored("plugins/ib", "vm::the_long")]).needs(vm![MPICH, OPEN_MPI, PIP, MPI4PY, NUMPY]).builds(LIBUCP).long(),
    Suite::new("topology-vm", &[Ignored("host/topology", "vm::")]).needs(vm![Program("lstopo-no-graphics", "hwloc-nox")]).long(),
    Suite::new("ucx-clients", &[Ignored("compat", "long::")])
        .needs(&[ROOT, IP, MPICH, OPEN_MPI, PIP, MPI4PY, NUMPY, Debian("hpcc"), Debian("netpipe-mpich2"), Need::Tool("micromamba")]).builds(LIBUCP).long(),
    Suite::new("ofi-providers", &[Ignored("tests/ofi", "providers::")])
        .needs(&[ROOT, IP, Debian("nftables"), MPICH, LIBFABRIC, Need::Tool("micromamba")]).builds(OFI).long(),
    Suite::new("ofi-verbs", &[Ignored("tests/ofi", "verbs::boot")]).needs(vm![ROOT, MPICH, LIBFABRIC]).builds(OFI).long(),
    Suite::new("aarch64", &[Command(&["tests/emulated", "aarch64"])]).needs(emulated!["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"]).long(),
    Suite::new("ppc64le", &[Command(&["tests/emulated", "powerpc64le"])]).needs(emulated!["gcc-powerpc64le-linux-gnu", "libc6-dev-ppc64el-cross"]).long(),
    Suite::new("s390x", &[Command(&["tests/emulated", "s390x"])]).needs(emulated!["gcc-s390x-linux-gnu", "libc6-dev-s390x-cross"]).long(),
    Suite::new("bench", &[Call(crate::bench::check)]).needs(&[UCX]).long(),
    Suite::new("gpu-bundle", &[Call(crate::gpu_bundle::check)]).needs(&[Need::Tool("micromamba")]).builds(&["plugins/rocm"]).long(),
    Suite::new("ib-bundle", &[Call(crate::ib_bundle::check)]).needs(vm![CONDA]).builds(&["plugins/ib"]).long(),
    Suite::new("moved-prefix", &[Call(installed::moved_prefix)]).long(),
    Suite::new("build-files", &[Call(installed::build_files), Call(installed::ucp_build_files)]).needs(&[Program("cmake", "cmake"), Program("pkg-config", "pkg-config"), Program("make", "make")]).long(),
    Suite::new("new-rust-plugin", &[Call(installed::new_rust_plugin)]).long(),
    Suite::new("cargo-install", &[Call(installed::cargo_install)]).long(),
    Suite::new("crates", &[Call(installed::crates)]).long(),
    Suite::new("debs", &[Command(&["cargo", "xtask", "package"]), Command(&["packaging/check-debs", "target/packages"])])
        .needs(&[ROOT, IP, Debian("debhelper"), Debian("build-essential"), Debian("lintian"), Debian("mmdebstrap")]).long(),
    Suite::new("recipes", &[Command(&["packaging/check-recipes"])]).needs(&[CONDA]).long(),
    Suite::new("rpms", &[Command(&["cargo", "xtask", "package", "--rpm", "--profile=dev"]), Command(&["packaging/check-rpms", "target/packages"])])
        .needs(&[Program("rpmbuild", "rpm"), Program("cpio", "cpio")]).long(),
];
