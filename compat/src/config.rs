//! Settings.

use crate::abi::*;
use crate::barrier::{barrier, status};
use crate::pointer::{File, Handle, Out, Text};
use parking_lot::Mutex;
use polyrail_config::{Config, Sources};

pub struct Settings(pub Mutex<Config>);

/// Reads `ucx.conf`, the named file, Polyrail's files, `UCX_*`, `<prefix>_UCX_*` and `POLYRAIL_*`.
#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(prefix: Text, file: Text, out: Out<Handle<Settings>>) -> Code {
    status(|| {
        let mut sources = Sources::system();
        if let Some(prefix) = prefix.optional().filter(|prefix| !prefix.is_empty()) {
            sources = sources.with_ucx_prefix(&prefix);
        }
        if let Some(file) = file.optional().filter(|file| !file.is_empty()) {
            sources = sources.with_ucx_file(&*file);
        }
        let config = Config::load_from(&sources)?;
        polyrail::raw::report_faults(&config);
        out.put(|| Ok(Handle::new(Settings(config.into()))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(settings: Handle<Settings>) {
    // SAFETY: the program gives the handle up.
    barrier(|| unsafe { settings.take() }.map(drop))
}

/// A name with no counterpart is accepted, and has no effect. One that UCX lacks is refused, as is a malformed value.
#[unsafe(no_mangle)]
extern "C" fn ucp_config_modify(settings: Handle<Settings>, name: Text, value: Text) -> Code {
    status(|| Ok((settings.get()?.0.lock()).set_ucx(&name.get()?, &value.get()?)?))
}

/// Prints the `UCX_` settings that were given, and those that can state a value of Polyrail's. `polyrail config` prints the rest.
#[unsafe(no_mangle)]
extern "C" fn ucp_config_print(settings: Handle<Settings>, file: File, title: Text, flags: u32) {
    barrier(|| {
        let config = settings.get()?.0.lock();
        let mut text = String::new();
        if flags & UCS_CONFIG_PRINT_HEADER != 0 {
            text += &format!("#\n# {}\n#\n", title.optional().unwrap_or_default());
        }
        if flags & UCS_CONFIG_PRINT_CONFIG == 0 {
            return file.write(&text);
        }
        for (name, value) in config.ucx_values() {
            if flags & UCS_CONFIG_PRINT_DOC != 0 {
                let help = value
                    .help
                    .as_deref()
                    .unwrap_or("This has no effect on Polyrail.");
                text += &format!("\n# {help}\n");
            }
            if flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT != 0 && value.is_default {
                text += "# ";
            }
            text += &format!("UCX_{name}={}\n", value.text);
        }
        file.write(&text)
    })
}
