//! Checking a plugin's file before the dynamic loader sees it.
//!
//! `dlopen` maps what the headers promise, so a truncated file raises SIGBUS inside it. It also
//! runs the file's constructors, which a file that is no plugin of ours should not get.

#![forbid(unsafe_code)]

use std::env::consts::ARCH;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use object::read::elf::{FileHeader, ProgramHeader, Sym};
use object::{NativeEndian, ReadCache, ReadRef, elf};

use crate::abi::NOTE_TRANSPORTS;

#[cfg(target_pointer_width = "64")]
type Header = elf::FileHeader64<NativeEndian>;
#[cfg(target_pointer_width = "32")]
type Header = elf::FileHeader32<NativeEndian>;

/// Under the names of `std::env::consts::ARCH`.
const MACHINES: &[(u16, &str)] = &[
    (elf::EM_X86_64, "x86_64"),
    (elf::EM_386, "x86"),
    (elf::EM_AARCH64, "aarch64"),
    (elf::EM_ARM, "arm"),
    (elf::EM_PPC64, "powerpc64"),
    (elf::EM_S390, "s390x"),
    (elf::EM_RISCV, "riscv64"),
    (elf::EM_LOONGARCH, "loongarch64"),
];

/// Checks that the file is a whole library for this machine, which exports the entry function of
/// `module`. Gives the module's transports, if the file lists them.
pub fn check(path: &Path, module: &str) -> Result<Option<Vec<String>>, String> {
    let unreadable = |error| format!("the file cannot be read: {error}");
    // Before opening, which would hang on a FIFO.
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err("it is not a regular file".into());
    }
    if metadata.permissions().mode() & 0o002 != 0 {
        return Err("the file is writable by anyone; run `chmod o-w` on it".into());
    }
    let length = metadata.len();
    if length == 0 {
        return Err("the file is empty; install it again".into());
    }
    let data = &ReadCache::new(File::open(path).map_err(unreadable)?);
    let header = native_header(data, length)?;
    check_whole(header, data, length)?;
    check_entry(header, data, &entry_name(module))?;
    Ok(noted_transports(header, data, module))
}

pub fn entry_name(module: &str) -> String {
    format!("polyrail_plugin_{module}_v1")
}

fn noted_transports(header: &Header, data: &ReadCache<File>, module: &str) -> Option<Vec<String>> {
    let segments = header.program_headers(NativeEndian, data).ok()?.iter();
    let mut notes = segments
        .filter_map(|it| it.notes(NativeEndian, data).ok()?)
        .flatten()
        .flatten();
    notes.find_map(|note| {
        let is_ours = note.name() == b"Polyrail" && note.n_type(NativeEndian) == NOTE_TRANSPORTS;
        let text = str::from_utf8(note.desc()).ok().filter(|_| is_ours)?;
        let list = text
            .trim_end_matches('\0')
            .strip_prefix(module)?
            .strip_prefix(':')?;
        Some(list.split(',').map(|name| name.trim().to_owned()).collect())
    })
}

fn truncated(length: u64, needed: u64) -> String {
    format!("the file is truncated: {length} bytes of at least {needed}; install it again")
}

fn damaged(error: object::Error) -> String {
    format!("the file is damaged ({error}); install it again")
}

fn native_header(data: &ReadCache<File>, length: u64) -> Result<&Header, String> {
    if data.read_bytes_at(0, 4) != Ok(&elf::ELFMAG) {
        return Err("it is not an ELF shared library".into());
    }
    let header: &Header = data
        .read_at(0)
        .map_err(|()| truncated(length, size_of::<Header>() as u64))?;

    // `e_machine` is at the same offset whatever the word size, but in the file's byte order.
    let same_order = header.is_big_endian() == cfg!(target_endian = "big");
    let machine = header.e_machine(NativeEndian);
    let machine = if same_order {
        machine
    } else {
        machine.swap_bytes()
    };
    let name = MACHINES
        .iter()
        .find(|known| known.0 == machine)
        .map(|known| known.1);
    let ours = MACHINES
        .iter()
        .map(|known| known.1)
        .find(|name| *name == ARCH);
    if name != ours {
        let name = name.map_or(format!("ELF machine {machine}"), str::to_owned);
        return Err(format!(
            "it is built for another architecture: {name}, not {ARCH}"
        ));
    }
    if !same_order || !header.is_supported() {
        return Err(
            "it is built for another architecture: its word size or byte order differs".into(),
        );
    }
    if header.e_type(NativeEndian) != elf::ET_DYN {
        return Err("it is an ELF file but not a shared library; link it with -shared".into());
    }
    Ok(header)
}

fn check_whole(header: &Header, data: &ReadCache<File>, length: u64) -> Result<(), String> {
    let holds = |(offset, size): (u64, u64)| match offset.saturating_add(size) {
        end if end > length => Err(truncated(length, end)),
        _ => Ok(()),
    };
    let table = |offset: <Header as FileHeader>::Word, count: u16, each: u16| {
        holds((
            Into::<u64>::into(offset),
            u64::from(count) * u64::from(each),
        ))
    };
    let endian = NativeEndian;
    table(
        header.e_shoff(endian),
        header.e_shnum(endian),
        header.e_shentsize(endian),
    )?;
    table(
        header.e_phoff(endian),
        header.e_phnum(endian),
        header.e_phentsize(endian),
    )?;
    let segments = header.program_headers(endian, data).map_err(damaged)?;
    segments
        .iter()
        .try_for_each(|segment| holds(segment.file_range(endian)))
}

fn check_entry(header: &Header, data: &ReadCache<File>, entry: &str) -> Result<(), String> {
    // Section headers are optional. Without them, `dlsym` has the last word.
    if header.e_shoff(NativeEndian) == 0 {
        return Ok(());
    }
    let symbols = header
        .sections(NativeEndian, data)
        .and_then(|sections| sections.symbols(NativeEndian, data, elf::SHT_DYNSYM))
        .map_err(damaged)?;
    let exports: Vec<_> = symbols
        .iter()
        .filter(|symbol| !symbol.is_undefined(NativeEndian))
        .filter_map(|symbol| symbols.symbol_name(NativeEndian, symbol).ok())
        .filter(|name| name.starts_with(b"polyrail_plugin_"))
        .map(String::from_utf8_lossy)
        .collect();
    if exports.iter().any(|name| name == entry) {
        return Ok(());
    }
    let stem = entry.trim_end_matches(|c: char| c.is_ascii_digit());
    let ours = &entry[stem.len()..];
    let major = exports
        .iter()
        .find_map(|name| name.strip_prefix(stem)?.parse::<u32>().ok());
    Err(match (major, exports.first()) {
        (Some(major), _) => format!(
            "it is built for plugin ABI version {major}, and this host has version {ours}; install a matching build"
        ),
        (None, Some(other)) => format!(
            "it lacks the entry function {entry} but has {other}; the file's name must match the module's"
        ),
        (None, None) => format!("it lacks the entry function {entry}, so it is not a plugin"),
    })
}
