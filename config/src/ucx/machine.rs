//! This machine, under the names that the sections of a `ucx.conf` test for.

use std::fs::{self, File};
use std::io::Read;

/// What a line such as `CPU model = Milan` is compared with, or `None` if `label` is no such test.
pub fn fact(label: &str) -> Option<String> {
    Some(match label.to_lowercase().as_str() {
        "cpu vendor" => cpu(&first_cpu()).0.to_owned(),
        "cpu model" => cpu(&first_cpu()).1.to_owned(),
        "product name" => fs::read_to_string("/sys/devices/virtual/dmi/id/product_name")
            .map_or("unknown".to_owned(), |name| name.trim().to_owned()),
        _ => return None,
    })
}

/// The kernel takes long to list the CPUs of a large machine, and the first one is enough.
fn first_cpu() -> String {
    let mut text = String::new();
    let _ = File::open("/proc/cpuinfo").and_then(|file| file.take(1024).read_to_string(&mut text));
    text
}

/// UCX's names for the vendor and the model.
fn cpu(cpuinfo: &str) -> (&'static str, &'static str) {
    let field = |name: &str| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find_map(|(key, value)| (key.trim() == name).then(|| value.trim()))
    };
    match (field("CPU implementer"), field("CPU part")) {
        (Some("0x41" | "0x4e"), Some("0xd4f")) => return ("Nvidia", "Grace"),
        (Some("0x41" | "0x4e"), Some("0x010")) => return ("Nvidia", "Vera"),
        (Some("0x41" | "0x4e"), _) => return ("Nvidia", "ARM 64-bit"),
        (Some("0x46"), Some("0x001")) => return ("Fujitsu ARM", "FUJITSU-A64FX"),
        (Some("0x46"), Some("0x003")) => return ("Fujitsu ARM", "FUJITSU-MONAKA"),
        (Some("0x46"), _) => return ("Fujitsu ARM", "ARM 64-bit"),
        (Some(_), _) => return ("Generic ARM", "ARM 64-bit"),
        (None, _) => {}
    }
    let vendor = match field("vendor_id") {
        Some("GenuineIntel") => "Intel",
        Some("AuthenticAMD") => "AMD",
        Some("CentaurHauls" | "Shanghai") => "Zhaoxin",
        _ if cfg!(target_arch = "powerpc64") => "Generic PPC",
        _ if cfg!(target_arch = "riscv64") => return ("Generic RV64G", "RV64G"),
        _ => "unknown",
    };
    let number = |name| field(name).and_then(|text| text.parse::<u32>().ok());
    let model = match (vendor, number("cpu family").zip(number("model"))) {
        ("Intel", Some((6, 0x1a | 0x1e | 0x1f | 0x2e))) => "Nehalem",
        ("Intel", Some((6, 0x25 | 0x2c | 0x2f))) => "Westmere",
        ("Intel", Some((6, 0x2a | 0x2d))) => "SandyBridge",
        ("Intel", Some((6, 0x3a | 0x3e))) => "IvyBridge",
        ("Intel", Some((6, 0x3c | 0x3f | 0x45 | 0x46))) => "Haswell",
        ("Intel", Some((6, 0x3d | 0x47 | 0x4f | 0x56))) => "Broadwell",
        ("Intel", Some((6, 0x4e | 0x55 | 0x5e))) => "Skylake",
        ("Intel", Some((6, 0x6a | 0x6c | 0x7e))) => "Icelake",
        ("Intel", Some((6, 0xcf))) => "Emerald Rapids",
        ("AMD", Some((0x17, 0x29))) => "Naples",
        ("AMD", Some((0x17, 0x31))) => "Rome",
        ("AMD", Some((0x19, 0x00 | 0x01))) => "Milan",
        ("AMD", Some((0x19, 0x11 | 0x90))) => "Genoa",
        ("AMD", Some((0x1a, _))) => "Turin",
        ("Zhaoxin", Some((6, 0x0f))) => "Zhangjiang",
        ("Zhaoxin", Some((7, 0x1b))) => "Wudaokou",
        ("Zhaoxin", Some((7, 0x3b))) => "Lujiazui",
        _ => "unknown",
    };
    (vendor, model)
}

#[cfg(test)]
mod tests {
    use super::cpu;

    #[test]
    fn cpus_get_the_names_that_ucx_gives_them() {
        let x86 = "vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 1\nmodel name\t: EPYC";
        assert_eq!(cpu(x86), ("AMD", "Milan"));
        let arm = "CPU implementer\t: 0x41\nCPU part\t: 0xd4f";
        assert_eq!(cpu(arm), ("Nvidia", "Grace"));
    }
}
