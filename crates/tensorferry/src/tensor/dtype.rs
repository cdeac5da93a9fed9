//! Element types.

macro_rules! dtypes {
    ($($variant:ident $name:literal ($code:literal, $bits:literal, $lanes:literal),)*) => {
        /// The type of a tensor's elements. Nothing here computes, so only their size matters to us.
        #[derive(Clone, Copy, PartialEq, Hash, Eq, Debug)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
            /// Elements of this many bytes that only their own library understands, such as records and strings.
            Opaque(u32),
        }

        impl DType {
            /// Every type but the opaque ones.
            pub const NAMED: &[Self] = &[$(Self::$variant),*];

            /// Its name in NumPy, PyTorch and JAX.
            pub fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$variant => Some($name),)*
                    Self::Opaque(_) => None,
                }
            }

            /// DLPack's type code, bits and lanes.
            pub fn to_dlpack(self) -> Option<(u8, u8, u16)> {
                match self {
                    $(Self::$variant => Some(($code, $bits, $lanes)),)*
                    Self::Opaque(_) => None,
                }
            }

            /// The type with DLPack's type code, bits and lanes.
            pub fn from_dlpack(code: u8, bits: u8, lanes: u16) -> Option<Self> {
                match (code, bits, lanes) {
                    $(($code, $bits, $lanes) => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// The bytes in one element.
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => $bits * $lanes / 8,)*
                    Self::Opaque(size) => size as usize,
                }
            }
        }
    };
}

dtypes! {
    Int8 "int8" (0, 8, 1),
    Int16 "int16" (0, 16, 1),
    Int32 "int32" (0, 32, 1),
    Int64 "int64" (0, 64, 1),
    UInt8 "uint8" (1, 8, 1),
    UInt16 "uint16" (1, 16, 1),
    UInt32 "uint32" (1, 32, 1),
    UInt64 "uint64" (1, 64, 1),
    Float16 "float16" (2, 16, 1),
    Float32 "float32" (2, 32, 1),
    Float64 "float64" (2, 64, 1),
    BFloat16 "bfloat16" (4, 16, 1),
    Complex32 "complex32" (5, 32, 1),
    Complex64 "complex64" (5, 64, 1),
    Complex128 "complex128" (5, 128, 1),
    Bool "bool" (6, 8, 1),
    Float8E3M4 "float8_e3m4" (7, 8, 1),
    Float8E4M3 "float8_e4m3" (8, 8, 1),
    Float8E4M3B11Fnuz "float8_e4m3b11fnuz" (9, 8, 1),
    Float8E4M3Fn "float8_e4m3fn" (10, 8, 1),
    Float8E4M3Fnuz "float8_e4m3fnuz" (11, 8, 1),
    Float8E5M2 "float8_e5m2" (12, 8, 1),
    Float8E5M2Fnuz "float8_e5m2fnuz" (13, 8, 1),
    Float8E8M0Fnu "float8_e8m0fnu" (14, 8, 1),
    Float4E2M1FnX2 "float4_e2m1fn_x2" (17, 4, 2),
}

impl DType {
    /// The type with this name.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::NAMED.iter().copied().find(|dtype| dtype.name() == Some(name))
    }
}

impl std::fmt::Display for DType {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.name() {
            Some(name) => out.write_str(name),
            None => write!(out, "V{}", self.size()),
        }
    }
}

/// A Rust type that tensors can be made of.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// Its type in a tensor.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty: $dtype:ident),*) => {
        $(impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        })*
    };
}

elements!(i8: Int8, i16: Int16, i32: Int32, i64: Int64, u8: UInt8, u16: UInt16, u32: UInt32, u64: UInt64, f32: Float32, f64: Float64);
