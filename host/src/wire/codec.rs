//! Reading and writing the fields of wire formats.

/// Somewhere to write.
pub(super) trait Sink {
    fn append(&mut self, bytes: &[u8]);
}

impl Sink for Vec<u8> {
    fn append(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

/// A value with a wire form. Reading advances the input, and gives `None` if it is short or wrong.
pub(super) trait Field: Sized {
    fn write(&self, output: &mut impl Sink);
    fn read(input: &mut &[u8]) -> Option<Self>;

    fn write_list(items: &[Self], output: &mut impl Sink) {
        items.iter().for_each(|item| item.write(output));
    }

    fn read_list(count: usize, input: &mut &[u8]) -> Option<Vec<Self>> {
        (0..count).map(|_| Self::read(input)).collect()
    }
}

impl Field for u8 {
    #[inline(always)]
    fn write(&self, output: &mut impl Sink) {
        output.append(&[*self]);
    }

    #[inline(always)]
    fn read(input: &mut &[u8]) -> Option<Self> {
        input.split_off_first().copied()
    }

    fn write_list(bytes: &[Self], output: &mut impl Sink) {
        output.append(bytes);
    }

    fn read_list(count: usize, input: &mut &[u8]) -> Option<Vec<Self>> {
        input.split_off(..count).map(<[u8]>::to_vec)
    }
}

macro_rules! integer_fields {
    ($($integer:ty),*) => {$(
        impl Field for $integer {
            #[inline(always)]
            fn write(&self, output: &mut impl Sink) {
                output.append(&self.to_le_bytes());
            }

            #[inline(always)]
            fn read(input: &mut &[u8]) -> Option<Self> {
                let (bytes, rest) = input.split_first_chunk()?;
                *input = rest;
                Some(Self::from_le_bytes(*bytes))
            }
        }
    )*};
}

integer_fields!(u16, u32, u64, u128);

impl Field for bool {
    #[inline(always)]
    fn write(&self, output: &mut impl Sink) {
        u8::from(*self).write(output);
    }

    #[inline(always)]
    fn read(input: &mut &[u8]) -> Option<Self> {
        Some(u8::read(input)? != 0)
    }
}

/// A list of at most 65,535 items, after their count.
impl<T: Field> Field for Vec<T> {
    fn write(&self, output: &mut impl Sink) {
        let count = u16::try_from(self.len()).unwrap_or(u16::MAX);
        count.write(output);
        T::write_list(&self[..count.into()], output);
    }

    fn read(input: &mut &[u8]) -> Option<Self> {
        T::read_list(u16::read(input)?.into(), input)
    }
}

impl<T: Field> Field for Option<T> {
    fn write(&self, output: &mut impl Sink) {
        self.is_some().write(output);
        self.iter().for_each(|value| value.write(output));
    }

    fn read(input: &mut &[u8]) -> Option<Self> {
        match bool::read(input)? {
            true => T::read(input).map(Some),
            false => Some(None),
        }
    }
}

impl Field for String {
    fn write(&self, output: &mut impl Sink) {
        self.clone().into_bytes().write(output);
    }

    fn read(input: &mut &[u8]) -> Option<Self> {
        String::from_utf8(Field::read(input)?).ok()
    }
}

/// Gives a struct a wire form that states its length, so that later versions can append fields.
macro_rules! record {
    ($name:ident { $($field:ident),* }) => {
        impl $crate::wire::codec::Field for $name {
            fn write(&self, output: &mut impl $crate::wire::codec::Sink) {
                let mut body = Vec::<u8>::with_capacity(128);
                $(self.$field.write(&mut body);)*
                body.write(output);
            }

            fn read(input: &mut &[u8]) -> Option<Self> {
                let length = u16::read(input)?;
                let mut body = input.split_off(..usize::from(length))?;
                Some(Self { $($field: $crate::wire::codec::Field::read(&mut body)?),* })
            }
        }
    };
}

pub(super) use record;
