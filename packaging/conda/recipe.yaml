# rattler-build build --recipe packaging/conda
# With `--variant rocm=true` it also builds the ROCm plugin, and with `--variant profile=dev` it does not optimise.
context:
  version: "0.1.0"

recipe:
  name: polyrail
  version: ${{ version }}

build:
  number: 0
  skip: not linux

outputs:
  # Compiles every part once. Each package then takes its own files.
  - staging:
      name: parts
    source:
      path: ../..
    requirements:
      build:
        - ${{ compiler('c') }}
        - ${{ compiler('rust') }}
        - ${{ stdlib('c') }}
        # From 22 on, the bindgen that ibverbs-sys uses takes the structures of verbs.h for empty.
        - clang <22
        - libclang <22
      host:
        - rdma-core
        - if: rocm == "true"
          then: hip-devel
      ignore_run_exports:
        by_name: [rdma-core, hip-runtime-amd]
    build:
      script:
        env:
          PARTS: core,shm,tcp,tls,ucx,dev,cuda,gni,ofi,ib${{ ",rocm" if rocm == "true" else "" }}
          PROFILE: ${{ profile }}
        content: |
          export HIP_PATH=$PREFIX LIBCLANG_PATH=$BUILD_PREFIX/lib
          export BINDGEN_EXTRA_CLANG_ARGS="--sysroot=$CONDA_BUILD_SYSROOT -I$PREFIX/include"
          # conda's Rust gives the linker an RPATH into the prefix, but no search path for rdma-core.
          export CARGO_BUILD_RUSTFLAGS="$CARGO_BUILD_RUSTFLAGS -L native=$PREFIX/lib"
          # xtask itself runs on the build machine.
          target=$CARGO_BUILD_TARGET
          unset CARGO_BUILD_TARGET
          cargo xtask install --locked --profile "$PROFILE" --target "$target" --prefix "$PREFIX" --parts "$PARTS"

  - package:
      name: polyrail
    inherit: parts
    build:
      files:
        - bin/polyrail
        - lib/polyrail/libpolyrail_shm.so
        - lib/polyrail/libpolyrail_tcp.so
        - share/{bash-completion,doc,fish,man,zsh}/**
    tests:
      - script:
          - UCX_TLS=sm polyrail perf --local -t tag_bw -s 1M -n 20 -w 1 --verify

  - package:
      name: polyrail-ucx
    inherit: parts
    build:
      files:
        - lib/polyrail/ucx/libuc*
    requirements:
      run:
        - ${{ pin_subpackage('polyrail', exact=True) }}
    tests:
      - script:
          - polyrail run -- true

  - package:
      name: polyrail-dev
    inherit: parts
    build:
      files:
        - include/polyrail/**
        - lib/polyrail/ucx/{include,lib}/**
        - share/{cmake,pkgconfig,polyrail}/**
    tests:
      - script:
          - test -f "$PREFIX/include/polyrail/plugin.h"

  - package:
      name: polyrail-tls
    inherit: parts
    build:
      files:
        - lib/polyrail/libpolyrail_tls.so
    requirements:
      run:
        - ${{ pin_subpackage('polyrail', upper_bound=None) }}
    tests:
      - script:
          - UCX_TLS=tls UCX_NET_DEVICES=lo polyrail perf --local -t tag_bw -s 1M -n 20 -w 1 --verify

  - package:
      name: polyrail-ib
    inherit: parts
    build:
      files:
        - lib/polyrail/libpolyrail_ib.so
    requirements:
      host:
        - rdma-core
      run:
        - ${{ pin_subpackage('polyrail', upper_bound=None) }}
    tests:
      - script:
          - polyrail modules | grep libpolyrail_ib.so | grep -v -e rejected -e 'missing library'

  - package:
      name: polyrail-cuda
    inherit: parts
    build:
      files:
        - lib/polyrail/libpolyrail_cuda.so
    requirements:
      run:
        - ${{ pin_subpackage('polyrail', upper_bound=None) }}
    tests:
      - script:
          - polyrail modules | grep libpolyrail_cuda.so | grep -v -e rejected -e 'missing library'

  - package:
      name: polyrail-gni
    inherit: parts
    build:
      files:
        - lib/polyrail/libpolyrail_gni.so
    requirements:
      run:
        - ${{ pin_subpackage('polyrail', upper_bound=None) }}
    tests:
      - script:
          - polyrail modules | grep libpolyrail_gni.so | grep -v -e rejected -e 'missing library'

  - package:
      name: polyrail-ofi
    inherit: parts
    build:
      files:
        - lib/polyrail/libpolyrail_ofi.so
    requirements:
      run:
        - ${{ pin_subpackage('polyrail', upper_bound=None) }}
        - libfabric >=1.17
    tests:
      - script:
          - polyrail modules | grep libpolyrail_ofi.so | grep -v -e rejected -e 'missing library'

  - package:
      name: polyrail-rocm
    inherit: parts
    build:
      skip: rocm != "true"
      files:
        - lib/polyrail/libpolyrail_rocm.so
    requirements:
      host:
        - hip-devel
      run:
        - ${{ pin_subpackage('polyrail', upper_bound=None) }}
    tests:
      - script:
          - polyrail modules | grep libpolyrail_rocm.so | grep -v -e rejected -e 'missing library'

about:
  summary: Communication library for HPC with transports as plugins
  license: BSD-3-Clause
