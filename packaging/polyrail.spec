# `cargo xtask package --rpm` makes the two sources and builds this.
%bcond_without ib
%bcond_without rocm
%{!?cargo_profile: %global cargo_profile release}
%global debug_package %{nil}

# The libraries in this folder have UCX's sonames. They must never satisfy, or pull in, UCX itself.
%global __provides_exclude_from ^%{_libdir}/polyrail/
%global __requires_exclude ^libuc[mpst]\\.so

Name:           polyrail
Version:        0.1.0
Release:        1%{?dist}
Summary:        Communication library for HPC with transports as plugins
License:        BSD-3-Clause
Source0:        polyrail-%{version}.tar.gz
Source1:        polyrail-%{version}-vendor.tar.gz
BuildRequires:  cargo gcc
%if %{with ib}
BuildRequires:  clang clang-devel rdma-core-devel
%endif
%if %{with rocm}
BuildRequires:  rocm-hip-devel
%endif

%description
Polyrail moves tagged messages, active messages, streams, remote memory accesses
and atomics between processes. This package has the polyrail command and the
shared-memory and TCP transports.

%package ucx
Summary:        Runs MPI, OpenSHMEM and other UCX programs on Polyrail
Requires:       polyrail%{?_isa} = %{version}-%{release}
%description ucx
A libucp in a private folder, used only under "polyrail run".

%package devel
Summary:        Header for writing Polyrail transports in C
%description devel
The plugin ABI's header, with pkg-config and CMake files.

%package tls
Summary:        Encrypted transport for Polyrail
Requires:       polyrail%{?_isa} >= %{version}
%description tls
A plugin for TLS 1.3 over TCP. It is used only by jobs that ask for it.

%if %{with ib}
%package ib
Summary:        InfiniBand and RoCE transport for Polyrail
Requires:       polyrail%{?_isa} >= %{version}
%description ib
A plugin for RDMA devices, through libibverbs.
%endif

%package cuda
Summary:        NVIDIA GPU memory support for Polyrail
Requires:       polyrail%{?_isa} >= %{version}
%description cuda
A plugin for CUDA memory. It opens the NVIDIA driver when there is one.

%if %{with rocm}
%package rocm
Summary:        AMD GPU memory support for Polyrail
Requires:       polyrail%{?_isa} >= %{version}
%description rocm
A plugin for ROCm memory, through the HIP runtime.
%endif

%package gni
Summary:        Cray Gemini and Aries transport for Polyrail
Requires:       polyrail%{?_isa} >= %{version}
%description gni
A plugin for Cray's uGNI. It opens libugni when there is one.

%package ofi
Summary:        EFA, Slingshot and Omni-Path transport for Polyrail
Requires:       polyrail%{?_isa} >= %{version}
Recommends:     libfabric%{?_isa} >= 1.17
%description ofi
A plugin for the networks of libfabric. It opens the library when it finds their hardware.

%prep
%setup -q -a 1
cat >> .cargo/config.toml <<'CONFIG'

[source.crates-io]
replace-with = "vendored"

[source.vendored]
directory = "vendor"
CONFIG

%build
cargo xtask install --offline --locked --profile %{cargo_profile} \
    --prefix %{_prefix} --libdir %{_libdir} --destdir "$PWD/stage" \
    --parts core,shm,tcp,tls,ucx,dev,cuda,gni,ofi%{?with_ib:,ib}%{?with_rocm:,rocm}

%install
cp -a stage/. %{buildroot}

%files
%{_bindir}/polyrail
%dir %{_libdir}/polyrail
%{_libdir}/polyrail/libpolyrail_shm.so
%{_libdir}/polyrail/libpolyrail_tcp.so
%{_datadir}/doc/polyrail/
%{_mandir}/man1/polyrail*.1*
%{_datadir}/bash-completion/completions/polyrail
%{_datadir}/fish/vendor_completions.d/polyrail.fish
%{_datadir}/zsh/site-functions/_polyrail

%files ucx
%dir %{_libdir}/polyrail/ucx
%{_libdir}/polyrail/ucx/libuc?.so.0

%files devel
%{_includedir}/polyrail/
%dir %{_libdir}/polyrail
%dir %{_libdir}/polyrail/ucx
%{_libdir}/polyrail/ucx/include/
%{_libdir}/polyrail/ucx/lib/
%{_datadir}/pkgconfig/polyrail.pc
%{_datadir}/cmake/Polyrail/
%{_datadir}/polyrail/

%files tls
%{_libdir}/polyrail/libpolyrail_tls.so

%if %{with ib}
%files ib
%{_libdir}/polyrail/libpolyrail_ib.so
%endif

%files cuda
%{_libdir}/polyrail/libpolyrail_cuda.so

%if %{with rocm}
%files rocm
%{_libdir}/polyrail/libpolyrail_rocm.so
%endif

%files gni
%{_libdir}/polyrail/libpolyrail_gni.so

%files ofi
%{_libdir}/polyrail/libpolyrail_ofi.so
