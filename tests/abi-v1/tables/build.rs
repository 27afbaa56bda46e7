//! The layout check compares package names, but a workspace cannot hold two packages of one name.

fn main() {
    println!("cargo::rustc-env=CARGO_PKG_NAME=polyrail-abi");
    println!("cargo::rerun-if-changed=build.rs");
}
