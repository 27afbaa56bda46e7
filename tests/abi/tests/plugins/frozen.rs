//! Plugins built against version 1 load in this host.

use crate::{built, compile, scratch};
use polyrail_abi_tests::FROZEN_HEADER;
use polyrail_config::Config;
use polyrail_loader::abi::{AtomicOps, DeviceFlags, Status};
use polyrail_loader::driver::Interface;
use polyrail_loader::{Modules, State};
use std::path::Path;

/// Loads the module `frozen` as a program would, and checks what both languages' plugins say.
fn load(plugin: &Path) -> Modules {
    let mut config = Config::defaults();
    let folder = plugin.parent().unwrap().to_str().unwrap();
    for (key, value) in [
        ("plugin_path", folder),
        ("modules", "frozen"),
        ("frozen.max_payload", "9k"),
    ] {
        config.set(key, value).unwrap();
    }
    let modules = Modules::load(&mut config, &[]).unwrap();
    let report = modules.reports().iter().find(|it| it.name == "frozen");
    assert_eq!(report.map(|it| it.state), Some(State::Loaded), "{report:?}");
    for resource in modules.resources() {
        let device = &resource.device;
        assert_eq!((&*device.name, device.max_payload), ("ice0", 9 << 10));
        assert_eq!(device.pci_bus_id.as_deref(), Some("0000:3b:00.0"));
        assert_eq!(device.flags, DeviceFlags::INTRA_NODE);
        let refusal = Interface::open(&resource.transport, device).unwrap_err();
        assert_eq!(refusal.status(), Status::UNAVAILABLE);
    }
    modules
}

#[test]
fn a_rust_plugin_loads_with_every_table_and_with_an_unknown_layout_format() {
    let modules = load(&built("frozen"));
    let names = modules.resources().iter().map(|it| it.transport.name());
    assert_eq!(Vec::from_iter(names), ["frozen", "future"]);
    for resource in modules.resources() {
        let (transport, device) = (&resource.transport, &resource.device);
        assert!(transport.has_wakeup() && transport.has_manager());
        assert!(transport.has_registration() && transport.has_sharing());
        assert_eq!(
            (device.one_sided.max_put, device.one_sided.max_get),
            (11, 12)
        );
        assert_eq!(device.atomics.ops64, AtomicOps::SWAP);
    }
    assert_eq!(modules.device_memory()[0].devices()[0].name, "glacier");
}

#[test]
fn a_c_plugin_loads_with_a_table_that_the_host_does_not_know() {
    let folder = scratch();
    let modules = load(&compile(
        "tests/abi-v1/plugin.c",
        FROZEN_HEADER,
        "frozen",
        &folder,
    ));
    let [resource] = modules.resources() else {
        panic!("it has one device");
    };
    let refusal = Interface::open(&resource.transport, &resource.device).unwrap_err();
    assert_eq!(refusal.message(), "device 0 is frozen");
}
