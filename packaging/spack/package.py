"""Polyrail for Spack. docs/packaging.md says how to use it."""

import os

from spack.package import (
    EnvironmentModifications,
    Executable,
    Package,
    Prefix,
    Spec,
    depends_on,
    license,
    requires,
    variant,
    version,
)

# The parts of `cargo xtask install` that are variants: whether each is on by default, and what it is.
OPTIONAL_PARTS: dict[str, tuple[bool, str]] = {
    "shm": (True, "The shared-memory transport"),
    "tcp": (True, "The TCP transport"),
    "tls": (False, "The encrypted transport, TLS over TCP"),
    "ucx": (True, "A libucp for MPI and other UCX programs"),
    "ib": (False, "The InfiniBand and RoCE transports"),
    "ofi": (False, "The transport for EFA, Slingshot and Omni-Path"),
    "gni": (False, "The Cray Gemini and Aries transport"),
    "cuda": (False, "Support for NVIDIA GPU memory"),
    "rocm": (False, "Support for AMD GPU memory"),
}


class Polyrail(Package):  # type: ignore[misc]
    """A communication library for HPC, with transports as plugins."""

    # The source is a checkout, through `spack dev-build`, or an archive in the working directory.
    url = f"file://{os.getcwd()}/polyrail-0.1.0.tar.gz"
    manual_download = True

    license("BSD-3-Clause")

    version("0.1.0")

    for part, (default, description) in OPTIONAL_PARTS.items():
        variant(part, default=default, description=description)

    requires("platform=linux")

    depends_on("c", type="build")
    depends_on("rust@1.88:", type="build")
    depends_on("llvm@:21+clang", type="build", when="+ib")
    depends_on("rdma-core", when="+ib")
    depends_on("libfabric@1.17:", when="+ofi")
    depends_on("hip", when="+rocm")

    def setup_build_environment(self, env: EnvironmentModifications) -> None:
        if self.spec.satisfies("+ib"):
            env.set("LIBCLANG_PATH", self.spec["llvm"].prefix.lib)
            env.set("BINDGEN_EXTRA_CLANG_ARGS", f"-I{self.spec['rdma-core'].prefix.include}")
        if self.spec.satisfies("+rocm"):
            env.set("HIP_PATH", self.spec["hip"].prefix)

    def install(self, spec: Spec, prefix: Prefix) -> None:
        parts = ["core", "dev", *(part for part in OPTIONAL_PARTS if spec.satisfies(f"+{part}"))]
        cargo = Executable("cargo")
        cargo("xtask", "install", "--locked", "--prefix", prefix, "--parts", ",".join(parts))
