//! Everything that is installed. `debian/` and the recipes in `packaging/` group the parts into packages.

use crate::needs::Need::{self, File as Header, Program};
use File::{Built, Link, Source, Template, Tree};

/// One installed file. The last field is its path under the prefix, where a leading `lib/`
/// stands for the library directory.
pub enum File {
    /// A file that Cargo leaves in the profile's folder.
    Built(&'static str, &'static str),
    /// A symbolic link to this relative path.
    Link(&'static str, &'static str),
    /// A file of the repository.
    Source(&'static str, &'static str),
    /// A folder of the repository, with all that is in it.
    Tree(&'static str, &'static str),
    /// A file of the repository, with `@VERSION@` and `@LIBDIR@` filled in.
    Template(&'static str, &'static str),
}

pub struct Part {
    pub name: &'static str,
    /// The folders of the workspace members that it is built from.
    pub crates: &'static [&'static str],
    /// What building those needs, beyond Rust and a C compiler.
    pub needs: &'static [Need],
    pub files: &'static [File],
}

#[rustfmt::skip]
pub const PARTS: &[Part] = &[
    Part { name: "core", crates: &["cli"], needs: &[], files: &[
        Built("polyrail", "bin/polyrail"),
        Source("LICENSE", "share/doc/polyrail/LICENSE"),
        Source("config/polyrail.toml", "share/doc/polyrail/examples/polyrail.toml"),
    ] },
    Part { name: "shm", crates: &["plugins/shm/dylib"], needs: &[], files: &[
        Built("libpolyrail_shm.so", "lib/polyrail/libpolyrail_shm.so"),
    ] },
    Part { name: "tcp", crates: &["plugins/tcp/dylib"], needs: &[], files: &[
        Built("libpolyrail_tcp.so", "lib/polyrail/libpolyrail_tcp.so"),
    ] },
    Part { name: "tls", crates: &["plugins/tls"], needs: &[], files: &[
        Built("libpolyrail_tls.so", "lib/polyrail/libpolyrail_tls.so"),
    ] },
    Part { name: "ucx", crates: &["compat", "compat/ucs", "compat/ucm", "compat/uct"], needs: &[], files: &[
        Built("libucs.so", "lib/polyrail/ucx/libucs.so.0"),
        Built("libucm.so", "lib/polyrail/ucx/libucm.so.0"),
        Built("libuct.so", "lib/polyrail/ucx/libuct.so.0"),
        Built("libucp.so", "lib/polyrail/ucx/libucp.so.0"),
    ] },
    Part { name: "dev", crates: &[], needs: &[], files: &[
        Source("plugin-api/include/polyrail/plugin.h", "include/polyrail/plugin.h"),
        // The two crates inherit from the workspace's manifest.
        Source("Cargo.toml", "share/polyrail/rust/Cargo.toml"),
        Source("plugin-api/Cargo.toml", "share/polyrail/rust/plugin-api/Cargo.toml"),
        Tree("plugin-api/src", "share/polyrail/rust/plugin-api/src"),
        Tree("plugin-api/abi", "share/polyrail/rust/plugin-api/abi"),
        Template("packaging/polyrail.pc.in", "share/pkgconfig/polyrail.pc"),
        Template("packaging/PolyrailConfig.cmake.in", "share/cmake/Polyrail/PolyrailConfig.cmake"),
        Template("packaging/PolyrailConfigVersion.cmake.in", "share/cmake/Polyrail/PolyrailConfigVersion.cmake"),
        // With these, lib/polyrail/ucx looks like a prefix of UCX, both to a linker and to an RPATH.
        Tree("compat/dev", "lib/polyrail/ucx"),
        Link("../libucp.so.0", "lib/polyrail/ucx/lib/libucp.so"),
        Link("../libucp.so.0", "lib/polyrail/ucx/lib/libucp.so.0"),
        Link("../libucs.so.0", "lib/polyrail/ucx/lib/libucs.so"),
        Link("../libucs.so.0", "lib/polyrail/ucx/lib/libucs.so.0"),
        Link("../libucm.so.0", "lib/polyrail/ucx/lib/libucm.so"),
        Link("../libucm.so.0", "lib/polyrail/ucx/lib/libucm.so.0"),
        Link("../libuct.so.0", "lib/polyrail/ucx/lib/libuct.so"),
        Link("../libuct.so.0", "lib/polyrail/ucx/lib/libuct.so.0"),
    ] },
    Part { name: "ib", crates: &["plugins/ib"], needs: VERBS, files: &[
        Built("libpolyrail_ib.so", "lib/polyrail/libpolyrail_ib.so"),
    ] },
    Part { name: "cuda", crates: &["plugins/cuda"], needs: &[], files: &[
        Built("libpolyrail_cuda.so", "lib/polyrail/libpolyrail_cuda.so"),
    ] },
    Part { name: "rocm", crates: &["plugins/rocm"], needs: HIP, files: &[
        Built("libpolyrail_rocm.so", "lib/polyrail/libpolyrail_rocm.so"),
    ] },
    Part { name: "gni", crates: &["plugins/gni"], needs: &[], files: &[
        Built("libpolyrail_gni.so", "lib/polyrail/libpolyrail_gni.so"),
    ] },
    Part { name: "ofi", crates: &["plugins/ofi"], needs: &[], files: &[
        Built("libpolyrail_ofi.so", "lib/polyrail/libpolyrail_ofi.so"),
    ] },
];

#[rustfmt::skip]
const VERBS: &[Need] = &[
    Program("clang", "clang"),
    Header(&["/usr/include/infiniband/verbs.h"], "libibverbs-dev"),
    Header(&["/usr/include/rdma/rdma_cma.h"], "librdmacm-dev"),
];

#[rustfmt::skip]
const HIP: &[Need] = &[
    Header(&["/usr/include/hip/hip_runtime_api.h", "/opt/rocm/include/hip"], "libamdhip64-dev"),
];
