//! The pointers that programs pass. Each type stands for the promise that `ucp.h` asks of callers,
//! which is what makes its methods safe.

use crate::abi::constants::{Code, UCP_ENTITY_NAME_MAX, UCS_ERR_LAST, UCS_ERR_NO_MEMORY, UCS_OK};
use crate::status::{Failure, Result, fail, invalid};
use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::ptr::{self, NonNull};

#[cold]
fn null<T: ?Sized>() -> Failure {
    let kind = std::any::type_name::<T>().rsplit("::").next();
    invalid(format_args!(
        "a pointer to {} is NULL",
        kind.unwrap_or_default()
    ))
}

/// A pointer of the program's own, which is only handed back.
#[repr(transparent)]
#[derive(Clone, Copy, Default)]
pub struct Opaque(pub usize);

/// An object of this library that the program has not destroyed, or null.
#[repr(transparent)]
pub struct Handle<T>(*mut T);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> Handle<T> {
    pub const NULL: Self = Self(ptr::null_mut());

    pub fn new(object: T) -> Self {
        Self(Box::into_raw(Box::new(object)))
    }

    /// The handle of an object that was made by [`new`](Self::new).
    #[inline(always)]
    pub fn of(object: &T) -> Self {
        Self(ptr::from_ref(object).cast_mut())
    }

    #[inline(always)]
    pub fn optional(&self) -> Option<&T> {
        // SAFETY: the type's promise.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub fn get(&self) -> Result<&T> {
        self.optional().ok_or_else(null::<T>)
    }

    /// For a field or a callback's argument, whose type is declared without the object's.
    #[inline(always)]
    pub fn opaque(self) -> Opaque {
        Opaque(self.0.expose_provenance())
    }

    /// Takes the object back.
    ///
    /// # Safety
    /// No copy of the handle may be used again.
    pub unsafe fn take(self) -> Result<Box<T>> {
        self.get()?;
        // SAFETY: it came from `new`, and the caller's promise.
        Ok(unsafe { Box::from_raw(self.0) })
    }
}

/// Where the program wants a result, or null.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Clone for Out<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Out<T> {}

impl<T> Out<T> {
    /// Makes the value only if there is a place for it.
    pub fn put(self, make: impl FnOnce() -> Result<T>) -> Result {
        NonNull::new(self.0).ok_or_else(null::<T>)?;
        self.put_if_wanted(make()?);
        Ok(())
    }

    #[inline(always)]
    pub fn put_if_wanted(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the type's promise.
            unsafe { self.0.write_unaligned(value) }
        }
    }
}

/// A structure of `ucp.h`.
pub trait Structure {
    /// The size of its first field, which is its mask if it has one.
    const MASK_SIZE: usize;
}

/// A structure that starts with a mask of its valid fields, or null, which has none. An older
/// program's structure is shorter than `T`, so no reference to the whole is ever made.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Masked<'a, T>(*mut T, PhantomData<&'a mut ()>);

impl<'a, T: Structure> Masked<'a, T> {
    pub const NONE: Self = Self(ptr::null_mut(), PhantomData);

    /// The mask of every structure but one has 64 bits.
    #[inline(always)]
    pub fn mask(&self) -> u64 {
        // SAFETY: the type's promise.
        unsafe {
            if self.0.is_null() {
                0
            } else if T::MASK_SIZE == size_of::<u32>() {
                self.0.cast::<u32>().read().into()
            } else {
                self.0.cast::<u64>().read()
            }
        }
    }

    /// Itself, unless it is null. Each later use is then one test shorter.
    #[inline(always)]
    pub fn given(self) -> Option<Self> {
        (!self.0.is_null()).then_some(self)
    }

    #[inline(always)]
    pub fn of(structure: &'a mut T) -> Self {
        Self(structure, PhantomData)
    }

    /// # Safety
    /// `T` must have a field `F` at `offset` that `bit` covers.
    #[inline(always)]
    pub unsafe fn slot<F>(self, bit: u64, offset: usize) -> Slot<'a, F> {
        let field = self.0.wrapping_byte_add(offset).cast();
        Slot(field, self.mask() & bit != 0, PhantomData)
    }
}

/// A field of a [`Masked`] structure, and whether its bit is set.
#[derive(Clone, Copy)]
pub struct Slot<'a, T>(*mut T, bool, PhantomData<&'a mut ()>);

impl<T: Copy> Slot<'_, T> {
    #[inline(always)]
    pub fn is_present(self) -> bool {
        self.1
    }

    #[inline(always)]
    pub fn get(self) -> Option<T> {
        // SAFETY: the mask says that the field is there and set.
        self.1.then(|| unsafe { self.0.read() })
    }

    #[inline(always)]
    pub fn or(self, default: T) -> T {
        self.get().unwrap_or(default)
    }

    /// `name` is that of its bit.
    pub fn required(self, name: &str) -> Result<T> {
        self.get()
            .ok_or_else(|| invalid(format_args!("the mask of the parameters lacks {name}")))
    }

    /// Fills in a field of an `attr` structure, if the program asked for it.
    pub fn set(self, value: T) {
        if self.1 {
            // SAFETY: the mask says that the field is there.
            unsafe { self.0.write(value) }
        }
    }
}

/// A C string, or null.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(*const c_char);

impl Text {
    pub fn optional(self) -> Option<String> {
        // SAFETY: the type's promise.
        let text = (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })?;
        Some(text.to_string_lossy().into_owned())
    }

    pub fn get(self) -> Result<String> {
        self.optional().ok_or_else(null::<str>)
    }
}

pub type Name = [u8; UCP_ENTITY_NAME_MAX];

/// As much of `text` as fits, with a terminator.
pub fn name(text: &str) -> Name {
    let mut name = [0; size_of::<Name>()];
    let length = text.len().min(name.len() - 1);
    name[..length].copy_from_slice(&text.as_bytes()[..length]);
    name
}

/// The program's memory, whose extent is another argument.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Data(pub *mut u8);

impl Data {
    pub const NULL: Self = Self(ptr::null_mut());

    /// # Safety
    /// Unless it is null, there must be `count` aligned and unchanging values here for `'a`.
    #[inline(always)]
    pub unsafe fn slice<'a, T>(self, count: usize) -> Result<&'a [T]> {
        if count == 0 {
            return Ok(&[]);
        }
        let first = NonNull::new(self.0).ok_or_else(null::<T>)?;
        // SAFETY: the caller's promise.
        Ok(unsafe { NonNull::slice_from_raw_parts(first.cast(), count).as_ref() })
    }

    /// # Safety
    /// Unless it is null, there must be room for a `T` here.
    #[inline(always)]
    pub unsafe fn out<T>(self) -> Out<T> {
        Out(self.0.cast())
    }

    /// # Safety
    /// Unless it is null, the structure must be here for `'a`.
    pub unsafe fn masked<'a, T>(self) -> Masked<'a, T> {
        Masked(self.0.cast(), PhantomData)
    }
}

/// A worker address or a remote key, at any alignment. It states its own length.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Packed(*mut c_void);

impl Packed {
    /// A copy for the program, which [`free`](Self::free) takes back.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        // SAFETY: the block is checked, and has room for the bytes.
        unsafe {
            let block = libc::malloc(bytes.len());
            if block.is_null() {
                return Err(fail(UCS_ERR_NO_MEMORY, "out of memory"));
            }
            block.copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len());
            Ok(Self(block))
        }
    }

    /// # Safety
    /// It must be null or come from [`new`](Self::new), and not be used again.
    pub unsafe fn free(self) {
        // SAFETY: the caller's promise.
        unsafe { libc::free(self.0) }
    }

    /// What follows a header of this length.
    pub fn after(self, header: usize) -> Self {
        Self(self.0.wrapping_byte_add(header))
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Its bytes. `length` checks the first few, and says how many there are.
    pub fn bytes<const N: usize>(
        &self,
        length: fn(&[u8; N]) -> polyrail::Result<usize>,
    ) -> Result<&[u8]> {
        // SAFETY: the type's promise; `length` refuses bytes that Polyrail did not write.
        unsafe {
            let prefix = Data(self.0.cast()).slice::<[u8; N]>(1)?;
            Data(self.0.cast()).slice(length(&prefix[0])?)
        }
    }
}

/// `ucs_status_ptr_t`: null for success, a status, or a request.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Request(pub *mut u8);

impl Request {
    pub const DONE: Self = Self::ended(UCS_OK);

    #[inline(always)]
    pub const fn ended(code: Code) -> Self {
        Self(std::ptr::without_provenance_mut(code as usize))
    }

    /// The status that this is, unless it is a request.
    #[inline(always)]
    pub fn as_status(self) -> Option<Code> {
        let number = self.0.addr();
        (number.wrapping_neg() <= UCS_ERR_LAST.unsigned_abs().into()).then_some(number as Code)
    }
}

/// A completion callback of the type that goes with its call, or null.
///
/// The older calls' callbacks lack the last argument. They get it anyway, which every C calling
/// convention that UCX supports allows.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Callback(pub *const c_void);

impl Callback {
    pub const NONE: Self = Self(std::ptr::null());
}

/// An open `FILE`, or null.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct File(*mut libc::FILE);

impl File {
    pub fn write(self, text: &str) -> Result {
        NonNull::new(self.0).ok_or_else(null::<libc::FILE>)?;
        // SAFETY: the type's promise.
        unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), self.0) };
        Ok(())
    }
}
