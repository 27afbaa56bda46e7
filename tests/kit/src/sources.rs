//! What tests fetch once and keep.

use crate::Limited;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A folder in `cache` that `fill` prepares once.
pub fn cached(cache: &Path, name: &str, fill: impl FnOnce(&Path)) -> PathBuf {
    let folder = cache.join(name);
    let lock = std::fs::File::create(folder.with_file_name(format!("{name}.lock"))).unwrap();
    rustix::fs::flock(&lock, rustix::fs::FlockOperation::LockExclusive).unwrap();
    if !folder.join("complete").exists() {
        let _ = std::fs::remove_dir_all(&folder);
        fill(&folder);
        std::fs::write(folder.join("complete"), "").unwrap();
    }
    folder
}

/// The tests of mpi4py's source package, kept in `cache`.
pub fn mpi4py_tests(cache: &Path, version: &str) -> PathBuf {
    cached(cache, &format!("mpi4py-{version}-source"), |folder| {
        let script = "python3 -m pip download --quiet --no-deps --no-binary mpi4py --dest \"$0\" \"mpi4py==$1\"
            tar --extract --strip-components 1 --directory \"$0\" --file \"$0\"/*.tar.gz";
        let mut fetch = Command::new("sh");
        fetch.args(["-ec", script]).arg(folder).arg(version);
        // An older one wants an older setuptools to say what it is.
        let constraints = folder.with_extension("constraints");
        std::fs::write(
            &constraints,
            if version < "4" {
                "setuptools<70\ncython<3\n"
            } else {
                ""
            },
        )
        .unwrap();
        fetch
            .env("PIP_CONSTRAINT", constraints)
            .succeeds_within(900);
    })
}
