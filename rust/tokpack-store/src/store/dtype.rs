//! The integer types in which token files hold ids.

use serde::{Deserialize, Serialize};

/// Named as in NumPy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    Uint8,
    Int8,
    Uint16,
    Int16,
    Uint32,
    Int32,
    Uint64,
    Int64,
}

/// Evaluates `$body` with `$integer` as the Rust type of a [`Dtype`].
#[macro_export]
macro_rules! with_integer {
    ($dtype:expr, $integer:ident => $body:expr) => {
        $crate::with_integer!($dtype, $integer, $body,
            Uint8 u8, Int8 i8, Uint16 u16, Int16 i16, Uint32 u32, Int32 i32, Uint64 u64, Int64 i64)
    };
    ($dtype:expr, $integer:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $($crate::Dtype::$variant => {
                type $integer = $type;
                $body
            })*
        }
    };
}

impl Dtype {
    /// Megatron's rule.
    pub fn for_vocabulary(size: u32) -> Self {
        if size < 65_500 { Self::Uint16 } else { Self::Int32 }
    }

    pub fn width(self) -> u64 {
        with_integer!(self, Integer => size_of::<Integer>() as u64)
    }

    /// Reads `ids.len()` ids from `bytes`, which need not be aligned.
    #[inline(always)]
    #[allow(clippy::unnecessary_cast)]
    pub fn widen(self, bytes: &[u8], ids: &mut [i64]) {
        with_integer!(self, Integer => {
            for (id, bytes) in ids.iter_mut().zip(bytes.as_chunks().0) {
                *id = Integer::from_le_bytes(*bytes) as i64;
            }
        })
    }

    /// Appends `ids`, which the caller knows to fit.
    #[inline]
    pub fn narrow(self, ids: &[u32], bytes: &mut Vec<u8>) {
        match self {
            Self::Int32 | Self::Uint32 => bytes.extend_from_slice(bytemuck::cast_slice(ids)),
            _ => with_integer!(self, Integer => bytes.extend(ids.iter().flat_map(|&id| (id as Integer).to_le_bytes()))),
        }
    }
}
