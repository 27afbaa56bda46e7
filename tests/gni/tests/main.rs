//! The shipped gni plugin, with the double in place of Cray's library.

mod commands;
mod counts;

use polyrail_testkit::{Limited, Prefix, in_repository};
use std::process::Command;

/// An installation with the plugin, on a machine of one generation.
struct Cray {
    prefix: Prefix,
    device: &'static str,
}

impl Cray {
    fn new(device: &'static str) -> Self {
        let prefix = Prefix::with(&["gni"]);
        Command::new("cc")
            .current_dir(in_repository("tests/gni/double"))
            .args("-O1 -Wall -Wextra -Werror -shared -fPIC -pthread -fvisibility=hidden".split(' '))
            .args(["domain.c", "endpoint.c", "queue.c", "-o"])
            .arg(prefix.path("lib/libugni.so.0"))
            .succeeds_within(300);
        Self { prefix, device }
    }

    /// As ALPS starts it.
    fn launch(&self, mut command: Command) -> Command {
        command
            .env("LD_LIBRARY_PATH", self.prefix.path("lib"))
            .env("POLYRAIL_PLUGIN_PATH", self.prefix.path("lib/polyrail"))
            .env("POLYRAIL_TEST_GNI", self.prefix.path("fabric"))
            .env("POLYRAIL_TEST_GNI_DEVICE", self.device)
            .env("POLYRAIL_TRANSPORTS", "gni")
            .env("UCX_NET_DEVICES", format!("lo,{}0", self.device))
            .envs([("PMI_GNI_COOKIE", "4242:"), ("PMI_GNI_PTAG", "7:")]);
        command
    }

    fn polyrail(&self, arguments: &str) -> Command {
        self.launch(self.prefix.polyrail(arguments))
    }
}
