! A solver trains a U-Net in its time loop to take LEAP steps at once. Each rank lends its own block and gets its own
! block back. CMakeLists.txt says how to build and run it.
program advection
    use, intrinsic :: iso_fortran_env, only: real64
    use mpi_f08
    use moonshard
    use picture
    use solver
    implicit none

    integer, parameter :: CASES = 4, LEAP = 10, UPDATES = 500, LEAPS_PER_CASE = 5
    type(domain) :: d
    type(ms_interp) :: interp
    real(real64), allocatable, target :: q(:, :, :, :), old(:, :, :, :) ! (x, y, DYE:V, case), with ghost cells
    character(4096) :: script, path
    integer :: nx, ny

    if (command_argument_count() /= 2) error stop "usage: advection surrogate.lua PICTURE.svg"
    call get_command_argument(1, script)
    call get_command_argument(2, path)
    call MPI_Init()
    d = decompose()
    nx = d%nx
    ny = d%ny
    allocate (q(0:nx + 1, 0:ny + 1, DYE:V, CASES), old(0:nx + 1, 0:ny + 1, DYE:V, CASES))

    call ms_open(interp, d%comm, threads=1)
    call ms_run_script(interp, script)
    call ms_call(interp, "surrogate.init", d%ranks_x, d%ranks_y, UPDATES)
    call train()
    call compare()
    call ms_close(interp)
    call MPI_Finalize()

contains

    subroutine train()
        real(real64) :: loss
        integer :: update, k
        do update = 0, UPDATES - 1
            do k = 1, CASES ! they start again in turn
                if (update == 0 .or. mod(update + k, LEAPS_PER_CASE) == 0) &
                    call start(d, update * CASES + k, q(:, :, :, k))
            end do
            old(:, :, :, :) = q
            call advance(d, q, LEAP)
            call ms_call(interp, "surrogate.step -> loss", ms_array(old(1:nx, 1:ny, :, :)), &
                         ms_array(q(1:nx, 1:ny, DYE:DYE, :)), result=loss)
            if (d%rank == 0 .and. mod(update + 1, 100) == 0) &
                print "(a, i4, a, es12.5)", "update", update + 1, "  loss", loss
        end do
    end subroutine

    ! On cases that it has not seen, the surrogate runs on its own output. Persistence predicts that nothing changes.
    subroutine compare()
        real(real64), allocatable, target :: guess(:, :, :, :)
        real(real64) :: error, persistence, fields(CELLS, CELLS, 3)
        integer :: k
        do k = 1, CASES
            call start(d, -k, q(:, :, :, k))
        end do
        old(:, :, :, :) = q
        allocate (guess, source=q)
        do k = 1, LEAPS_PER_CASE
            call advance(d, q, LEAP)
            call ms_call(interp, "surrogate.predict -> prediction", ms_array(guess(1:nx, 1:ny, :, :)), &
                         into=ms_array(guess(1:nx, 1:ny, DYE:DYE, :)))
            error = norm(d, guess(1:nx, 1:ny, DYE, :) - q(1:nx, 1:ny, DYE, :))
            persistence = norm(d, old(1:nx, 1:ny, DYE, :) - q(1:nx, 1:ny, DYE, :))
            if (d%rank == 0) &
                print "(a, i3, 2(a, es12.5))", "step", k * LEAP, "  error", error, "  persistence", persistence
        end do
        fields(:, :, 1) = whole(d, old(1:nx, 1:ny, DYE, 1))
        fields(:, :, 2) = whole(d, q(1:nx, 1:ny, DYE, 1))
        fields(:, :, 3) = whole(d, guess(1:nx, 1:ny, DYE, 1))
        if (d%rank == 0) call draw(trim(path), fields, [character(9) :: "Start", "Solver", "Surrogate"])
    end subroutine
end program
