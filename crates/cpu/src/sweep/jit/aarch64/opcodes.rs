//! Instructions, under the names that Arm gives them, with every register's field zero.

/// Its result goes in bits 0 to 4, and its sources in bits 5 to 9 and 16 to 20.
pub type Opcode = u32;

/// Makes an instruction on lanes of 32 bits one on lanes of 64. It is not for those on bits.
pub const LANES_OF_64: Opcode = 1 << 22;

macro_rules! opcodes {
    ($($(#[$doc:meta])* $name:ident = $bits:literal;)*) => { $($(#[$doc])* pub const $name: Opcode = $bits;)* };
}

// On lanes of 32 bits.
opcodes! {
    FADD = 0x4e20_d400;
    FSUB = 0x4ea0_d400;
    FMUL = 0x6e20_dc00;
    FDIV = 0x6e20_fc00;
    FMAX = 0x4e20_f400;
    FMIN = 0x4ea0_f400;
    FMLA = 0x4e20_cc00;
    FMLS = 0x4ea0_cc00;
    FCMEQ = 0x4e20_e400;
    FCMGE = 0x6e20_e400;
    FCMGT = 0x6ea0_e400;
    FABS = 0x4ea0_f800;
    FNEG = 0x6ea0_f800;
    FSQRT = 0x6ea1_f800;
    FRINTN = 0x4e21_8800;
    FRINTM = 0x4e21_9800;
    FRINTP = 0x4ea1_8800;
    FRINTZ = 0x4ea1_9800;
    SCVTF = 0x4e21_d800;
    /// It saturates, and makes zero of NaN, as Rust's casts do.
    FCVTZS = 0x4ea1_b800;
    ADD = 0x4ea0_8400;
    SUB = 0x6ea0_8400;
    /// This and the next two have no form for 64 bits.
    MUL = 0x4ea0_9c00;
    SMAX = 0x4ea0_6400;
    SMIN = 0x4ea0_6c00;
    ABS = 0x4ea0_b800;
    NEG = 0x6ea0_b800;
    CMEQ = 0x6ea0_8c00;
    CMGE = 0x4ea0_3c00;
    CMGT = 0x4ea0_3400;
    CMTST = 0x4ea0_8c00;
    /// A negative count shifts right.
    USHL = 0x6ea0_4400;
}

// On bits.
opcodes! {
    AND = 0x4e20_1c00;
    BIC = 0x4e60_1c00;
    ORR = 0x4ea0_1c00;
    ORN = 0x4ee0_1c00;
    EOR = 0x6e20_1c00;
    NOT = 0x6e20_5800;
    /// The result's register has the test, and the sources have the choices.
    BSL = 0x6e60_1c00;
    /// Takes the first source where the second is true, and leaves the rest.
    BIT = 0x6ea0_1c00;
    /// The same, where it is false.
    BIF = 0x6ee0_1c00;
}

// From lanes of one size to those of another.
opcodes! {
    UXTL_8_TO_16 = 0x2f08_a400;
    UXTL_16_TO_32 = 0x2f10_a400;
    SXTL_32_TO_64 = 0x0f20_a400;
    XTN_16_TO_8 = 0x0e21_2800;
    XTN_32_TO_16 = 0x0e61_2800;
    XTN_64_TO_32 = 0x0ea1_2800;
    SQXTN_64_TO_32 = 0x0ea1_4800;
    /// This and the next move 16 bits to the upper half of 32, and back.
    SHLL_16_TO_32 = 0x2e61_3800;
    SHRN_32_TO_16 = 0x0f10_8400;
    FCVTL_16_TO_32 = 0x0e21_7800;
    FCVTL_32_TO_64 = 0x0e61_7800;
    FCVTN_32_TO_16 = 0x0e21_6800;
    FCVTN_64_TO_32 = 0x0e61_6800;
    /// Only with `FEAT_BF16`.
    BFCVTN = 0x0ea1_6800;
}

// To test lanes for NaN.
opcodes! {
    FMAXV_OF_4 = 0x6e30_f800;
    FMAXP_OF_2 = 0x7e30_f800;
    /// It has no result but the flags.
    FCMP = 0x1e20_2000;
}

/// On general registers.
pub mod general {
    use super::Opcode;

    opcodes! {
        ADD = 0x8b00_0000;
        SUB = 0xcb00_0000;
        SUBS = 0xeb00_0000;
        MUL = 0x9b00_7c00;
        /// It gives zero for a zero divisor.
        SDIV = 0x9ac0_0c00;
        /// To `f32`, in the first lane of a vector register.
        SCVTF = 0x9e22_0000;
    }
}

/// For lanes of so many bits, and a smaller count.
pub const fn shl(bits: u32, count: u32) -> Opcode {
    0x4f00_5400 | (bits + count) << 16
}

/// Likewise. The count is not zero.
pub const fn ushr(bits: u32, count: u32) -> Opcode {
    0x6f00_0400 | (2 * bits - count) << 16
}

/// The sixteen bytes of its two sources that start at this one.
pub const fn ext(byte: usize) -> Opcode {
    0x6e00_0000 | (byte as u32) << 11
}
