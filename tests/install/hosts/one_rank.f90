! The Fortran module on one rank. Expected values come from Fortran's own array expressions. It ends with an error that
! nothing catches.
module callbacks
    use moonshard
    implicit none
contains
    ! The transpose of a matrix, a label, and what Lua's `inner` makes of the label.
    subroutine flip(interp, args, stat, errmsg)
        type(ms_interp), intent(in) :: interp
        type(ms_any), intent(in) :: args(:)
        integer, intent(inout) :: stat
        character(*), intent(inout) :: errmsg
        real, allocatable, target :: a(:, :), flipped(:, :)
        type(ms_any) :: inner
        if (size(args) /= 2) then
            stat = MS_ESHAPE
            errmsg = "it takes a matrix and a label"
            return
        end if
        associate (extents => ms_shape(args(1)%tensor))
            allocate (a(extents(1), extents(2)), flipped(extents(2), extents(1)))
        end associate
        call ms_copy_out(interp, args(1)%tensor, ms_array(a))
        flipped(:, :) = transpose(a)
        call ms_return(interp, ms_array(flipped))
        call ms_call(interp, "string.upper", args(2), result=inner)
        call ms_return(interp, inner)
    end subroutine
end module

program one_rank
    use, intrinsic :: iso_c_binding
    use, intrinsic :: iso_fortran_env
    use callbacks
    use moonshard
    implicit none

    type(ms_interp) :: interp
    character(300) :: errmsg
    integer :: stat

    call ms_run_string(interp, "", stat, errmsg)
    call fails(MS_EINVAL, "not open")
    call ms_open(interp, threads=-1, stat=stat, errmsg=errmsg)
    call fails(MS_EINVAL, "threads")
    call ms_open(interp, 0, stat=stat, errmsg=errmsg)
    call fails(MS_EINVAL, "MPI is not running")
    call ms_open(interp, threads=1, restricted=.true., memory=20000000_c_size_t)
    call ms_run_string(interp, "assert(not io) local s = ('x'):rep(30000000)", stat, errmsg)
    call fails(MS_ENOMEM, "")
    call ms_close(interp)

    call ms_open(interp, threads=1)
    call ms_run_string(interp, "ms = require 'moonshard' function echo(...) return ... end " // &
                       "function flat(x) return ms.reshape(x, { -1 }) end")
    call layouts()
    call types()
    call loans()
    call values()
    call training()
    call registered()
    print "(a)", "first"
    call ms_run_string(interp, "print('second\nthird')")
    print "(a)", "fourth"
    call ms_run_string(interp, "error('the end')")
    print "(a)", "not reached"

contains

    subroutine check(condition, claim)
        logical, intent(in) :: condition
        character(*), intent(in) :: claim
        if (.not. condition) error stop "false: " // claim
    end subroutine

    subroutine fails(code, part)
        integer, intent(in) :: code
        character(*), intent(in) :: part
        call check(stat == code .and. index(errmsg, part) > 0, "'" // trim(errmsg) // "' has " // part)
    end subroutine

    ! Lua sees the elements in Fortran's order, and the axes reversed.
    subroutine seen_as(array, elements, extents, claim)
        type(ms_array), intent(in) :: array
        integer, intent(in) :: elements(:), extents(:)
        character(*), intent(in) :: claim
        integer, target :: got(size(elements))
        type(ms_tensor) :: x
        call ms_lend(interp, array, x)
        call check(size(ms_shape(x)) == size(extents), claim)
        call check(all(ms_shape(x) == extents), claim)
        call ms_call(interp, "flat", x, into=ms_array(got))
        call check(all(got == elements), claim)
        call ms_take_back(x)
    end subroutine

    subroutine layouts()
        type :: cell
            real(real64) :: density
            real(real32) :: heat, spare
        end type
        real(real32), target :: a(0:6, -1:3, 2, 3), deep(2, 1, 2, 1, 2, 1, 2, 3), deeper(1, 1, 1, 1, 1, 1, 1, 1, 1)
        real(real64), target :: b(0:6, -1:3, 2, 3)
        real(real64), allocatable, target :: absent(:)
        real(real32), pointer :: heat(:, :)
        type(cell), target :: cells(3, 2)
        type(ms_any) :: text
        integer :: i
        a = reshape([(real(i), i=1, size(a))], shape(a))
        deep = reshape([(real(i), i=1, size(deep))], shape(deep))
        b = a
        call ms_run_string(interp, "function shape(x) return table.concat(x.shape, ' ') end")
        call ms_call(interp, "shape", ms_array(a), result=text)
        call check(text%text == "3 2 5 7", "the axes are reversed")
        call seen_as(ms_array(a), int([a]), shape(a), "whole")
        call seen_as(ms_array(b), int([a]), shape(a), "real64")
        call seen_as(ms_array(a(1:5, 0:2, :, :)), int([a(1:5, 0:2, :, :)]), [5, 3, 2, 3], "ghost cells")
        call seen_as(ms_array(b(6:0:-2, 1, 2:2, ::2)), int([a(6:0:-2, 1, 2:2, ::2)]), [4, 1, 2], "backwards")
        call seen_as(ms_array(a(3, 0, 1, 2)), [int(a(3, 0, 1, 2))], [integer ::], "a scalar")
        call seen_as(ms_array(a(1:0, :, 1, 1)), [integer ::], [0, 5], "empty")
        call seen_as(ms_array(deep), int([deep]), shape(deep), "rank 8")
        cells%density = b(1:3, 0:1, 1, 1)
        cells%heat = a(1:3, 0:1, 2, 2)
        heat => cells%heat
        call seen_as(ms_array(heat), int([cells%heat]), [3, 2], "a pointer to a component")
        call seen_as(ms_array(cells%density), int([cells%density]), [3, 2], "a component")
        call seen_as(ms_array(cells(2:, :)%heat), int([cells(2:, :)%heat]), [2, 2], "a section of a component")

        b = -1
        call ms_call(interp, "echo", ms_array(a(1:5, 0:2, :, :)), into=ms_array(b(1:5, 0:2, :, :)))
        call check(all(int(b(1:5, 0:2, :, :) - a(1:5, 0:2, :, :)) == 0) .and. count(b < 0) == 120, "ghosts are left")
        call ms_call(interp, "echo", ms_array(a(1:3, 0:1, 1, 3)), into=ms_array(cells%density))
        call check(all(int(cells%density - a(1:3, 0:1, 1, 3)) == 0), "a component is written")
        call check(all(int(cells%heat - a(1:3, 0:1, 2, 2)) == 0), "its neighbour is not")

        call ms_call(interp, "echo", ms_array(a(1:5, 0:2, :, :)), into=ms_array(b), stat=stat, errmsg=errmsg)
        call fails(MS_ESHAPE, "Fortran's order is (5, 3, 2, 3), not (7, 5, 2, 3)")
        call ms_call(interp, "echo", ms_array(deeper), stat=stat, errmsg=errmsg)
        call fails(MS_EINVAL, "more than 8 dimensions")
        call ms_call(interp, "echo", ms_array(absent), stat=stat, errmsg=errmsg)
        call fails(MS_EINVAL, "not allocated")
        call ms_call(interp, "echo", ms_on_gpu(ms_array(a)), stat=stat, errmsg=errmsg)
        call fails(MS_EDEVICE, "on a GPU")
    end subroutine

    subroutine types()
        integer(int32), target :: small(2) = [-3, huge(0_int32)]
        integer(int64), target :: large(2) = [-3_int64, huge(0_int64)], got(2)
        logical(c_bool), target :: mask(2) = [.true._c_bool, .false._c_bool]
        real(real64), target :: third = 1 / 3.0_real64, back
        call ms_call(interp, "echo", ms_array(small), into=ms_array(got))
        call check(all(got == small), "int32")
        call ms_call(interp, "echo", ms_array(large), into=ms_array(got))
        call check(all(got == large), "int64")
        call ms_call(interp, "echo", ms_array(mask), into=ms_array(got))
        call check(all(got == [1, 0]), "logical")
        call ms_call(interp, "echo", ms_array(third), into=ms_array(back))
        call check(abs(back - real(third, real32)) <= 0, "real64 is rounded to real32")
    end subroutine

    subroutine loans()
        interface
            integer(c_int) function view(tensor, array, err) bind(c, name="ms_view")
                import
                type(c_ptr), value :: tensor
                type(c_ptr), intent(out) :: array(16), err(300) ! room enough; the address is first
            end function
        end interface
        real(real32), target :: a(3, 2, 4)
        real(real64), target :: b(4)
        type(c_ptr) :: array(16), err(300)
        type(ms_tensor) :: x, y, copy
        type(ms_any) :: kept
        real :: total
        a = 1
        b = 1
        call ms_lend(interp, ms_array(a(:, :, 2:3)), x)
        call check(view(x%handle, array, err) == MS_OK, "a view")
        call check(c_associated(array(1), c_loc(a(1, 1, 2))), "a contiguous real32 section is not copied")
        call ms_lend(interp, ms_array(b(::2)), y)
        call ms_copy_in(interp, ms_array(b), copy)
        a = 2
        b = 3
        call ms_run_string(interp, "function sum(x, y, z) held = x return (x:sum() + y:sum() + z:sum()):item() end")
        call ms_call(interp, "sum", x, y, copy, result=total)
        call check(nint(total) == 24 + 6 + 4, "loans follow their arrays, and a copy does not")
        call ms_call(interp, "ms.tensor", y, result=kept)
        call ms_retain(kept%tensor)
        call ms_take_back(x)
        call ms_take_back(y)
        call ms_release(copy)
        call ms_call(interp, "held:sum", stat=stat, errmsg=errmsg)
        call fails(MS_EINVAL, "back")
        call ms_call(interp, "echo", x, stat=stat, errmsg=errmsg)
        call fails(MS_EINVAL, "was taken back")
        call ms_call(interp, "collectgarbage")
        call ms_call(interp, "collectgarbage")
        call ms_copy_out(interp, kept%tensor, ms_array(a(1:2, 1, 1)))
        call check(all(nint(a(:, 1, 1)) == [3, 3, 2]), "a retained tensor lasts")
        call ms_release(kept%tensor)
    end subroutine

    subroutine values()
        type(ms_any) :: got(8)
        integer :: n
        logical :: same
        call ms_call(interp, "echo  ", .true., 7, huge(0_int64), 0.5, 0.1_real64, "ab  ", "", results=got)
        call check(all(got%kind == [MS_IS_BOOLEAN, MS_IS_INTEGER, MS_IS_INTEGER, MS_IS_NUMBER, MS_IS_NUMBER, &
                                    MS_IS_TEXT, MS_IS_TEXT, MS_IS_NIL]), "kinds")
        call check(got(1)%boolean .and. got(2)%integer == 7 .and. got(3)%integer == huge(0_int64), "integers")
        call check(all(abs(got(4:5)%number - [0.5_real64, 0.1_real64]) <= 0), "numbers")
        call check(got(6)%text == "ab" .and. len(got(6)%text) == 2 .and. len(got(7)%text) == 0, "strings")
        call ms_call(interp, "rawequal", got(6), "ab", result=same)
        call check(same, "a result as an argument")
        n = 5
        call ms_call(interp, "echo", 0.5, result=n, stat=stat, errmsg=errmsg)
        call fails(MS_EDTYPE, "echo: its result is a float, not an integer")
        call ms_call(interp, "echo", huge(0_int64), result=n, stat=stat, errmsg=errmsg)
        call fails(MS_EDTYPE, "of 32 bits")
        call check(n == 5, "a refused result is not written")
        call ms_call(interp, "echo", (1, 2), stat=stat, errmsg=errmsg)
        call fails(MS_EDTYPE, "a value for Lua must be")
        call ms_call(interp, "echo", result=n, results=got, stat=stat, errmsg=errmsg)
        call fails(MS_EINVAL, "only one of")
        call ms_run_script(interp, "no such file.lua", stat=stat, errmsg=errmsg)
        call fails(MS_EIO, "'no such file.lua'")
    end subroutine

    ! y = 2 x, from a weight of 0.
    subroutine training()
        real(real64), target :: x(1, 3), y(1, 3), guess(1, 3)
        real(real64) :: loss
        integer :: step
        x(1, :) = [1, 2, 3]
        y = 2 * x
        call ms_run_string(interp, "trainer = ms.Trainer { optimizer = ms.optim.sgd { lr = 0.1 }, " // &
                           "model = function(b) local y = b.x * ms.param('w', { 1 }, { init = 0 }) " // &
                           "return ms.mse_loss(y, b.y), { y = y } end }")
        do step = 1, 10
            call ms_call(interp, "trainer:step{x, y} -> loss", ms_array(x), ms_array(y), result=loss)
            if (step == 1) call check(abs(loss - sum(y**2) / 3) < 1e-5, "the first loss")
        end do
        call ms_call(interp, "trainer:predict{x} -> y", ms_array(x), into=ms_array(guess))
        call check(all(abs(guess - y) < 1e-4), "it learns")
    end subroutine

    subroutine registered()
        real, target :: a(3, 2), b(2, 3)
        type(ms_any) :: got(2)
        a = reshape([1, 2, 3, 4, 5, 6], shape(a))
        call ms_register(interp, "solver.flip", flip)
        call ms_call(interp, "solver.flip", ms_array(a), "label", results=got)
        call ms_copy_out(interp, got(1)%tensor, ms_array(b))
        call check(all(nint(b) == nint(transpose(a))) .and. got(2)%text == "LABEL", "a callback's results")
        call ms_run_string(interp, "solver.flip()", stat, errmsg)
        call fails(MS_ESHAPE, "string:1: solver.flip: it takes a matrix and a label")
    end subroutine
end program
