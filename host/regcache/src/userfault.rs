//! The kernel's userfaultfd, used only for its reports of unmapping.

use crate::Span;
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_WRITEPROTECT};
use rustix::io::{Errno, Result};
use rustix::ioctl::{Opcode, Updater, ioctl};
use rustix::mm::{self, MapFlags, ProtFlags, UserfaultfdFlags, userfaultfd};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

const FEATURES: u32 = UFFD_FEATURE_EVENT_UNMAP
    | UFFD_FEATURE_EVENT_REMOVE
    | UFFD_FEATURE_EVENT_REMAP
    | UFFD_FEATURE_PAGEFAULT_FLAG_WP;

/// Opens a descriptor, or says why not and how to mend that.
pub fn open() -> std::result::Result<OwnedFd, String> {
    let file = open_any()?;
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let version = Vec::from_iter(
        release
            .split('.')
            .take(2)
            .map_while(|it| it.parse::<u32>().ok()),
    );
    if version < vec![5, 15] && !counts_changes() {
        return Err(
            "this kernel's userfaultfd can miss an unmapping when two threads unmap at \
            once; it takes Linux 5.15, or a distribution's kernel with that fix"
                .into(),
        );
    }
    Ok(file)
}

/// Whether [`is_changing`] still holds when one of two unmappings has been reported. Before Linux
/// 5.15 the kernel kept a flag and not a count, but distributions have carried the fix back.
fn counts_changes() -> bool {
    let (size, anywhere) = (rustix::param::page_size(), std::ptr::null_mut());
    // SAFETY: a new mapping.
    let mapped = unsafe {
        mm::mmap_anonymous(
            anywhere,
            5 * size,
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE,
        )
    };
    let (Ok(file), Ok(start)) = (open_any(), mapped.map(|it| it as usize)) else {
        return false;
    };
    let is_watched = watch(file.as_fd(), &(start..start + 5 * size)).is_ok();
    let unmap = |page: usize| {
        // SAFETY: nothing refers to the mapping.
        let unmap = move || _ = unsafe { mm::munmap(page as _, size) };
        crate::without_signals(|| std::thread::Builder::new().spawn(unmap)).ok()
    };
    let threads = [start + size, start + 3 * size].map(unmap);
    let soon = |is_so: &dyn Fn() -> bool| {
        let pause = |_| std::thread::sleep(Duration::from_micros(200));
        (0..50_000).map(pause).any(|()| is_so())
    };
    // Another thread may map a freed page again, but not as a part of this mapping.
    let middle = start + 2 * size..start + 3 * size;
    let both_wait = || crate::mappings::around(&middle).as_ref() == Ok(&middle);
    let counts = is_watched
        && soon(&both_wait)
        && soon(&|| read_loss(file.as_fd()).is_some())
        && soon(&|| threads.iter().flatten().any(|it| it.is_finished()))
        && is_changing(file.as_fd());
    // This lets the other thread go on.
    drop(file);
    threads.into_iter().flatten().for_each(|it| _ = it.join());
    for page in [0, 2, 4] {
        // SAFETY: nothing refers to what is left of the mapping.
        let _ = unsafe { mm::munmap((start + page * size) as _, size) };
    }
    counts
}

fn open_any() -> std::result::Result<OwnedFd, String> {
    let unprivileged = UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK | unprivileged;
    let mut api = uffdio_api {
        api: UFFD_API.into(),
        features: FEATURES.into(),
        ioctls: 0,
    };
    // SAFETY: no page is ever supplied or protected through it, and the request has this type.
    let opened = unsafe {
        userfaultfd(flags).and_then(|file| {
            ioctl(&file, Updater::<{ UFFDIO_API as Opcode }, _>::new(&mut api)).map(|()| file)
        })
    };
    match opened {
        Ok(file) if api.features as u32 & FEATURES == FEATURES => Ok(file),
        Ok(_) | Err(Errno::INVAL) => Err("this kernel's userfaultfd is too old; it takes Linux \
            5.11 on x86-64, or 6.10 on AArch64"
            .into()),
        Err(Errno::PERM | Errno::ACCESS | Errno::NOSYS) => Err("the userfaultfd system call is \
            forbidden or missing; allow it in the container's seccomp profile, or use a kernel \
            with CONFIG_USERFAULTFD"
            .into()),
        Err(error) => Err(format!("cannot open a userfaultfd: {error}")),
    }
}

fn range(span: &Span) -> uffdio_range {
    uffdio_range {
        start: span.start as u64,
        len: span.len() as u64,
    }
}

/// From now on, unmapping these pages waits until its report has been read.
pub fn watch(file: BorrowedFd<'_>, pages: &Span) -> Result<()> {
    let mut request = uffdio_register {
        range: range(pages),
        // Some mode is required. This one never faults, as no page is ever protected.
        mode: UFFDIO_REGISTER_MODE_WP.into(),
        ioctls: 0,
    };
    // SAFETY: the request has this type, and changes no memory.
    unsafe {
        let request = Updater::<{ UFFDIO_REGISTER as Opcode }, _>::new(&mut request);
        ioctl(file, request)
    }
}

/// Whether some thread has begun to unmap watched pages, and its report may be unread.
///
/// The kernel frees the addresses first and reports afterwards, so another thread can map them
/// again in between. It refuses every change of protection during that time, even an empty one.
pub fn is_changing(file: BorrowedFd<'_>) -> bool {
    let mut nothing = uffdio_writeprotect {
        range: range(&(0..0)),
        mode: 0,
    };
    // SAFETY: the request has this type, and covers no memory.
    let answer = unsafe {
        let request = Updater::<{ UFFDIO_WRITEPROTECT as Opcode }, _>::new(&mut nothing);
        ioctl(file, request)
    };
    answer != Err(Errno::INVAL)
}

/// Reads one report: the addresses that no longer have their pages.
pub fn read_loss(file: BorrowedFd<'_>) -> Option<Span> {
    let mut bytes = [0; size_of::<uffd_msg>()];
    rustix::io::read(file, &mut bytes).ok()?;
    // SAFETY: any bytes are a message, and any message can be read in each of its forms.
    let (start, end) = unsafe {
        let message: uffd_msg = std::mem::transmute(bytes);
        let (moved, removed) = (message.arg.remap, message.arg.remove);
        match u32::from(message.event) {
            UFFD_EVENT_REMAP => (moved.from, moved.from + moved.len),
            _ => (removed.start, removed.end),
        }
    };
    Some(start as usize..end as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::event::{PollFd, PollFlags, poll};
    use rustix::mm::{mmap_anonymous, munmap};

    #[test]
    fn a_kernel_that_is_accepted_counts_its_changes() {
        assert!(open().is_ok() && counts_changes());
    }

    #[test]
    fn an_unmapping_shows_before_its_report_is_read() {
        let (file, size) = (open().unwrap(), rustix::param::page_size());
        let anywhere = std::ptr::null_mut();
        // SAFETY: a new mapping.
        let start = unsafe { mmap_anonymous(anywhere, size, ProtFlags::WRITE, MapFlags::PRIVATE) };
        let start = start.unwrap() as usize;
        watch(file.as_fd(), &(start..start + size)).unwrap();
        assert!(!is_changing(file.as_fd()));

        // SAFETY: nothing refers to the mapping.
        let unmapper = std::thread::spawn(move || unsafe { munmap(start as _, size) });
        poll(&mut [PollFd::new(&file, PollFlags::IN)], None).unwrap();
        assert!(is_changing(file.as_fd()));
        assert_eq!(read_loss(file.as_fd()), Some(start..start + size));
        unmapper.join().unwrap().unwrap();
        assert!(!is_changing(file.as_fd()));
    }
}
