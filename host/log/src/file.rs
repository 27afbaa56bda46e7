//! The file that the setting `log_file` names.

use std::fs::File;
use std::sync::OnceLock;

/// `None` inside if the file could not be opened.
static FILE: OnceLock<Option<File>> = OnceLock::new();

/// Sends the lines to a file in place of standard error, unless `template` is empty. A process has
/// one log, so the first request holds. Processes that name the same file add to it in turn.
pub fn use_file(template: &str) {
    if template.is_empty() {
        return;
    }
    FILE.get_or_init(|| {
        let path = expand(template);
        let file = File::options().create(true).append(true).open(&path);
        let warn =
            |error: &_| crate::warn!("logging here, as log_file {path} cannot be opened: {error}");
        file.inspect_err(warn).ok()
    });
}

pub(crate) fn get() -> Option<&'static File> {
    FILE.get()?.as_ref()
}

/// Fills in the fields that UCX has, and keeps any other `%`.
fn expand(template: &str) -> String {
    let field = |letter: char| {
        Some(match letter {
            'p' => std::process::id().to_string(),
            'h' => rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .into_owned(),
            'u' => std::env::var("USER").ok()?,
            'i' => rustix::process::geteuid().as_raw().to_string(),
            'e' => std::env::current_exe()
                .ok()?
                .file_name()?
                .to_str()?
                .to_owned(),
            'c' => format!("{:02}", rustix::thread::sched_getcpu()),
            't' => std::time::UNIX_EPOCH.elapsed().ok()?.as_secs().to_string(),
            _ => return None,
        })
    };
    let mut pieces = template.split('%');
    let mut path = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        path += &match piece.chars().next().and_then(field) {
            Some(value) => value + &piece[1..],
            None => format!("%{piece}"),
        };
    }
    path
}
