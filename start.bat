@echo off
rem Double-click to set Solotron up and open the web UI. Arguments are passed on.
setlocal
rem From 3.8 on, start.py itself looks for a Python that fits.
set "CHECK=import sys; sys.exit(sys.version_info < (3, 8))"
set "PYTHON=python"
python -c "%CHECK%" >nul 2>nul
if "%ERRORLEVEL%"=="0" goto run
set "PYTHON=py -3"
py -3 -c "%CHECK%" >nul 2>nul
if "%ERRORLEVEL%"=="0" goto run
echo Solotron needs Python 3.11 to 3.14. Get it from https://www.python.org/downloads/ 1>&2
set "RESULT=1"
goto end

:run
%PYTHON% "%~dp0start.py" %*
set "RESULT=%ERRORLEVEL%"

:end
rem After a double click, keep the window open so that an error can be read.
if "%~1"=="" if not "%RESULT%"=="0" if not "%RESULT%"=="130" pause
exit /b %RESULT%
