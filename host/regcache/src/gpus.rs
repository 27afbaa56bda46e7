//! Machines where watching memory would harm the program.
//!
//! With HMM, a kernel on an NVIDIA GPU may use memory from `malloc`. That driver refuses a fault in
//! any mapping that has a userfaultfd, and the kernel then dies of an illegal address. A program can
//! load CUDA at any moment, so what counts is the machine and not the process.
#![forbid(unsafe_code)]

use std::fs::read_to_string;
use std::path::Path;

/// Fails, with the cause, if a GPU may use memory that would be watched. `root` is `/`.
pub fn check_gpus(root: &Path) -> Result<(), String> {
    let read = |file| read_to_string(root.join(file)).unwrap_or_default();
    let version = read("proc/driver/nvidia/version");
    // Only the open kernel modules have HMM.
    let is_closed = version.contains("Kernel Module") && !version.contains("Open Kernel Module");
    let is_off = read("sys/module/nvidia_uvm/parameters/uvm_disable_hmm").trim() == "Y";
    if !root.join("dev/nvidiactl").exists() || is_closed || is_off {
        return Ok(());
    }
    Err(
        "an NVIDIA GPU here may use memory from malloc (HMM), which watching that memory would \
        break; if the program's kernels use only CUDA's own allocations, set \
        `registration.watch = \"always\"`"
            .to_owned(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gpu_that_is_known_to_lack_hmm_allows_watching() {
        let root = tempfile::tempdir().unwrap();
        let allows_after = |file: &str, text: &str| {
            let file = root.path().join(file);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
            check_gpus(root.path()).is_ok()
        };
        let version = "proc/driver/nvidia/version";
        let open = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  570.86.15";
        let hmm_off = "sys/module/nvidia_uvm/parameters/uvm_disable_hmm";
        assert!(allows_after(version, ""), "a container with no GPU");
        assert!(!allows_after("dev/nvidiactl", ""));
        assert!(allows_after(
            version,
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05"
        ));
        assert!(!allows_after(version, open));
        assert!(!allows_after(hmm_off, "N\n"));
        assert!(allows_after(hmm_off, "Y\n"));
    }
}
