//! Runs `polyrail-gpu-check` on the shipped plugins, with doubles in place of the vendors' libraries.

use polyrail_config::Config;
use polyrail_loader::{Modules, State};
use std::os::unix::fs::symlink;
use std::{path::Path, process::Command};
use tempfile::TempDir;

const CHECK: &str = env!("CARGO_BIN_EXE_polyrail-gpu-check");
const VERSION: &str = "POLYRAIL_TEST_GPU_VERSION";
const NO_GPU: (&str, &str) = ("POLYRAIL_TEST_GPUS", "0");

/// A folder with one plugin and the double of its driver.
struct Stage {
    module: &'static str,
    folder: TempDir,
}

impl Stage {
    fn new(module: &'static str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = format!("libpolyrail_{module}.so");
        let built = Path::new(CHECK).with_file_name("deps").join(&file);
        symlink(built, folder.path().join(file)).unwrap();
        Self { module, folder }
    }

    fn with_double(module: &'static str) -> Self {
        let stage = Self::new(module);
        stage.build(module);
        stage
    }

    fn build(&self, double: &str) {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("doubles/build");
        let built = Command::new(script)
            .arg(double)
            .arg(self.folder.path())
            .status();
        assert!(built.unwrap().success());
    }

    /// Whether the checks passed, and all that they printed.
    fn run(&self, prefix: &str, variables: &[(&str, &str)]) -> (bool, String) {
        let output = Command::new(CHECK)
            .args([self.module, prefix])
            .env("LD_LIBRARY_PATH", self.folder.path())
            .env("POLYRAIL_PLUGIN_PATH", self.folder.path())
            .envs(variables.iter().copied())
            .output()
            .unwrap();
        let text = [output.stdout, output.stderr].concat();
        (
            output.status.success(),
            String::from_utf8_lossy(&text).into(),
        )
    }

    #[track_caller]
    fn passes(&self, prefix: &str, variables: &[(&str, &str)]) {
        let (passed, text) = self.run(prefix, variables);
        assert!(passed && !text.contains("needs a double"), "{text}");
    }

    #[track_caller]
    fn is_unavailable(&self, variable: (&str, &str), cause: &str) {
        let (passed, text) = self.run("plugin.links", &[variable]);
        assert!(
            !passed && text.contains("is unavailable") && text.contains(cause),
            "{text}"
        );
    }

    /// With the machine's own library, or none, the module loads only if there is such a GPU.
    fn loads_or_explains(&self, device_file: &str, causes: &[&str]) {
        let mut config = Config::defaults();
        config.set("modules", self.module).unwrap();
        config
            .set("plugin_path", self.folder.path().to_str().unwrap())
            .unwrap();
        let modules = Modules::load(&mut config, &[]).unwrap();
        let report = modules
            .reports()
            .iter()
            .find(|report| report.name == self.module)
            .unwrap();
        if report.state != State::Loaded || !Path::new(device_file).exists() {
            assert_eq!(report.state, State::Unavailable);
            assert!(
                causes.iter().any(|cause| report.reason.contains(cause)),
                "{report:?}"
            );
        }
    }
}

mod cuda {
    use super::*;

    #[test]
    fn passes_every_check() {
        Stage::with_double("cuda").passes("", &[]);
    }

    /// These lack the context's flag for synchronous copies, and the call for batches.
    #[test]
    fn works_with_earlier_drivers() {
        let stage = Stage::with_double("cuda");
        for checks in ["memcpy", "capture", "blocking_capture", "kernel_waits"] {
            stage.passes(&format!("ordering.{checks}"), &[(VERSION, "12000")]);
        }
        stage.passes("batches.", &[(VERSION, "12040")]);
    }

    #[test]
    fn prefers_the_driver_to_the_toolkits_stub() {
        let stage = Stage::with_double("cuda");
        let [stub, driver] = ["libcuda.so", "libcuda.so.1"].map(|it| stage.folder.path().join(it));
        std::fs::remove_file(&stub).unwrap();
        stage.build("stub");
        stage.passes("plugin.ipc", &[]);
        std::fs::rename(stub, driver).unwrap();
        let (passed, text) = stage.run("plugin.freed_pointer", &[]);
        assert!(!passed && text.contains("is the toolkit's stub"), "{text}");
    }

    #[test]
    fn names_an_old_driver_or_a_missing_gpu() {
        let stage = Stage::with_double("cuda");
        stage.is_unavailable((VERSION, "11080"), "is for CUDA 11.8");
        stage.is_unavailable(NO_GPU, "CUDA_ERROR_NO_DEVICE");
    }

    #[test]
    fn explains_itself_without_a_double() {
        Stage::new("cuda").loads_or_explains(
            "/dev/nvidiactl",
            &["libcuda.so.1 was not found", "cuInit: "],
        );
    }
}

mod rocm {
    use super::*;

    #[test]
    #[ignore = "needs the rocm plugin: cargo xtask test rocm"]
    fn passes_every_check_and_reads_each_versions_pointers() {
        let stage = Stage::with_double("rocm");
        stage.passes("", &[(VERSION, "7")]);
        stage.passes("plugin.", &[(VERSION, "6")]);
        stage.passes("plugin.", &[(VERSION, "5")]);
        stage.passes("nics.", &[(VERSION, "6")]);
        stage.passes("hip.foreign_copies", &[(VERSION, "5")]);
    }

    #[test]
    #[ignore = "needs the rocm plugin: cargo xtask test rocm"]
    fn names_an_unknown_runtime_or_a_missing_gpu() {
        let stage = Stage::with_double("rocm");
        stage.is_unavailable((VERSION, "8"), "HIP 8.2 may describe pointers");
        stage.is_unavailable((VERSION, "4"), "HIP 4.2 may describe pointers");
        stage.is_unavailable(NO_GPU, "hipErrorNoDevice");
    }

    #[test]
    #[ignore = "needs the rocm plugin: cargo xtask test rocm"]
    fn explains_itself_without_a_double() {
        Stage::new("rocm")
            .loads_or_explains("/dev/kfd", &["no AMD GPU is usable: hipGetDeviceCount"]);
    }
}
