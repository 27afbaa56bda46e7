//! Gives the library the soname of the one that it stands in for.

fn main() {
    let name = env!("CARGO_PKG_NAME").trim_start_matches("polyrail-");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,lib{name}.so.0");
    // Plugins and helper threads outlive `dlclose`, and call back into this library.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
