//! The shipped ofi plugin, on the real libfabric and on the double in `tests/ofi/double`.
//!
//! [`traffic`] and [`survival`] hold the checks. Each other module runs them on some providers.

mod actor;
mod debian;
mod doubled;
mod providers;
mod starting;
mod survival;
mod traffic;
mod verbs;

use polyrail_testkit::{Host, Limited, Prefix, built, in_repository};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

/// An installation with the plugin, and a machine on which it has one provider.
#[derive(Clone)]
struct Fabric {
    folder: PathBuf,
    /// Neither is there in the virtual machine, which is given a folder and is a machine already.
    prefix: Option<Arc<Prefix>>,
    host: Option<Arc<Host>>,
    variables: Vec<(String, String)>,
}

impl Fabric {
    /// With the system's libfabric, on a machine that has only loopback.
    fn real(provider: &str) -> Self {
        let prefix = Prefix::with(&["ofi"]);
        prefix.install(&built("actor"), "bin/actor");
        let fabric = Self::installed_in(prefix.path(""), provider);
        let prefix = Some(Arc::new(prefix));
        Self { prefix, ..fabric }.on(Host::machine())
    }

    fn installed_in(folder: PathBuf, provider: &str) -> Self {
        let (prefix, host, variables) = (None, None, Vec::new());
        Self {
            folder,
            prefix,
            host,
            variables,
        }
        .with("POLYRAIL_OFI_PROVIDER", provider)
        .with("POLYRAIL_TRANSPORTS", "ofi")
    }

    /// With the double in place of libfabric, as one of its providers.
    fn doubled(profile: &str) -> Self {
        let fabric = Self::real(profile);
        Command::new("cc")
            .current_dir(in_repository("tests/ofi/double"))
            .args("-std=gnu2x -O1 -Wall -Wextra -Wno-missing-field-initializers -Werror".split(' '))
            .args(
                "-shared -fPIC -fvisibility=hidden library.c domain.c endpoint.c traffic.c -o"
                    .split(' '),
            )
            .arg(fabric.folder.join("lib/libfabric.so.1"))
            .succeeds_within(300);
        // With the default of 10 datagrams, a busy machine would make the tests crawl.
        (fabric.host()).sh("echo 200 >/proc/sys/net/unix/max_dgram_qlen");
        let (libraries, cut) = (fabric.folder.join("lib"), fabric.folder.join("cut"));
        (fabric.with("LD_LIBRARY_PATH", libraries))
            .with("POLYRAIL_TEST_OFI", profile)
            .with("POLYRAIL_TEST_OFI_CUT", cut)
            .with("SLINGSHOT_VNIS", "12,13")
            .with("FI_OPX_UUID", "c0ffee")
    }

    /// The same installation on another machine.
    fn on(&self, host: Host) -> Self {
        // The shm provider's files outlive a process that is killed.
        host.sh("mount -t tmpfs tmpfs /dev/shm");
        Self {
            host: Some(Arc::new(host)),
            ..self.clone()
        }
    }

    fn host(&self) -> &Host {
        self.host.as_ref().unwrap()
    }

    fn with(&self, name: &str, value: impl AsRef<Path>) -> Self {
        let mut fabric = self.without(name);
        let value = value.as_ref().display().to_string();
        fabric.variables.push((name.to_owned(), value));
        fabric
    }

    fn without(&self, name: &str) -> Self {
        let mut fabric = self.clone();
        fabric.variables.retain(|variable| variable.0 != name);
        fabric
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = match &self.host {
            Some(host) => host.command(program),
            None => Command::new(program),
        };
        command.env("POLYRAIL_PLUGIN_PATH", self.folder.join("lib/polyrail"));
        command.envs(self.variables.iter().cloned());
        command
    }

    fn polyrail(&self, arguments: &str) -> Command {
        let mut command = self.command(self.folder.join("bin/polyrail"));
        command.args(arguments.split(' '));
        command
    }

    fn build_mpi_job(&self) {
        let prefix = self.prefix.as_ref().unwrap();
        prefix.compile("mpicc.mpich", "compat/tests/c/mpi_job.c");
    }
}
