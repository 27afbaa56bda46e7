//! How far apart the CPUs, memory, NICs and GPUs of a machine are.
//!
//! This crate is a part of `polyrail`, and its API may change in any release.
//!
//! A [`Topology`] comes from the running kernel ([`Topology::for_devices`] at job start,
//! [`Topology::scan`] for everything) or from a file ([`Topology::load`]). Ask it for the [`Path`]
//! between two [`Place`]s, which devices share a PCIe link, and which NICs a GPU or a rank should
//! use. What a source does not say is [`PathClass::Unknown`], which ranks behind every known path.
//!
//! ```
//! use polyrail_topology::{CpuSet, Place, Topology};
//!
//! let nic = "0000:3b:00.0";
//! let topology = Topology::for_devices("/sys", &[nic], None)?;
//! let here = Place::Cpus(CpuSet::of_this_thread());
//! let path = topology.path(&here, &Place::Device(nic.parse()?));
//! println!("{}: {} ns, {} bytes/s", path.class, path.latency_ns, path.bandwidth);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod bus_id;
mod correction;
mod cpu_set;
mod error;
mod model;
mod path;
mod pci;
mod source;
mod spread;

pub use bus_id::BusId;
pub use cpu_set::CpuSet;
pub use error::{Error, SyntaxError};
pub use model::{Cache, Device, DeviceKind, Fabric, GpuLink, GpuLinkKind, Hop, NumaNode, Topology};
pub use path::{DEFAULT_LINK_BANDWIDTH, Path, PathClass, Place};
pub use spread::SharedLink;
