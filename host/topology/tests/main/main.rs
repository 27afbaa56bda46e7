//! Tests of the topology crate, on small machines written here and on real ones' files.

mod bad_input;
mod files;
mod oddities;
mod real_machines;
mod spread;
mod sysfs;
mod vm;

use std::fs;

use polyrail_topology::{BusId, Error, Path, Place, Topology};
use tempfile::NamedTempFile;

fn id(text: &str) -> BusId {
    text.parse().unwrap()
}

fn device(text: &str) -> Place {
    id(text).into()
}

fn cpus(list: &str) -> Place {
    Place::Cpus(list.parse().unwrap())
}

/// The path between two devices, checked to be the same both ways.
fn between(topology: &Topology, a: &str, b: &str) -> Path {
    let path = topology.path(&device(a), &device(b));
    assert_eq!(path, topology.path(&device(b), &device(a)));
    path
}

fn file_with(contents: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    file
}

fn load(contents: impl AsRef<[u8]>) -> Result<Topology, Error> {
    Topology::load(file_with(contents))
}
